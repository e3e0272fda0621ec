//! The small integers and names that must not be mixed up.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable, Serialize, Deserialize)]
        #[repr(transparent)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl $name {
            /// The number, as an index.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id! {
    /// An entry of the model's vocabulary.
    Token
}

id! {
    /// A page of the KV cache: the keys and values of a fixed number of tokens, in every layer.
    Page
}

id! {
    /// The place of one running sequence, the same on every rank. It owns a page table and a sampler state.
    Slot
}

id! {
    /// A LoRA adapter, numbered in the order in which a model loaded them.
    Adapter
}

/// Names a request within one runtime. Ids are unique and increasing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// Names a conversation whose KV cache is kept between its requests. The caller chooses it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SessionId(pub String);
