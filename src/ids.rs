//! The small integers that must not be mixed up.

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
