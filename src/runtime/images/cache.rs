//! The encoder's results, kept for later requests.

use std::sync::Arc;

use hashlink::LruCache;

use super::Key;

/// Embeddings by their image's content. The least recently used go first.
pub(super) struct EncoderCache {
    entries: LruCache<Key, Arc<[f32]>>,
    bytes: usize,
    budget: usize,
}

impl EncoderCache {
    pub fn new(budget: usize) -> Self {
        Self { entries: LruCache::new_unbounded(), bytes: 0, budget }
    }

    pub fn get(&mut self, key: &Key) -> Option<Arc<[f32]>> {
        self.entries.get(key).cloned()
    }

    pub fn insert(&mut self, key: Key, rows: Arc<[f32]>) {
        self.bytes += size_of_val(&*rows);
        self.bytes -= self.entries.insert(key, rows).map_or(0, |replaced| size_of_val(&*replaced));
        while self.bytes > self.budget
            && let Some((_, oldest)) = self.entries.remove_lru()
        {
            self.bytes -= size_of_val(&*oldest);
        }
    }
}
