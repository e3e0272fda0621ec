//! What a scheduler counts. Totals are since the start.

macro_rules! metrics {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $kind,)*
        }

        impl std::ops::AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }
    )*};
}

metrics! {
    /// The work of a runtime, over all its replicas.
    Metrics {
        /// Where requests are now.
        requests: RequestMetrics,
        /// Prompts.
        prefill: PrefillMetrics,
        /// Answers.
        generation: GenerationMetrics,
        /// Speculative decoding.
        speculation: SpeculationMetrics,
        /// The KV pages and their reuse.
        context_cache: ContextCacheMetrics,
        /// Images.
        multimodal: MultimodalMetrics,
    }

    /// Where requests are now.
    RequestMetrics {
        /// Those that wait for a slot or for pages.
        waiting: u64,
        /// Those that hold a slot.
        running: u64,
        /// Live sessions.
        sessions: u64,
    }

    /// The work on prompts.
    PrefillMetrics {
        /// Prompts begun.
        prompts: u64,
        /// Their tokens.
        prompt_tokens: u64,
        /// Tokens computed: not those found in the cache, and again after a preemption.
        computed_tokens: u64,
    }

    /// The work on answers.
    GenerationMetrics {
        /// Steps of the model.
        steps: u64,
        /// Tokens generated.
        tokens: u64,
        /// Times that a sequence lost its pages, to be recomputed.
        preemptions: u64,
    }

    /// The work of speculative decoding.
    SpeculationMetrics {
        /// Times that a sequence's drafts were verified.
        iterations: u64,
        /// Tokens drafted.
        drafted_tokens: u64,
        /// Drafts that became part of an answer.
        accepted_tokens: u64,
    }

    /// The KV pages, each of which is free, used or cached, and their reuse.
    ContextCacheMetrics {
        /// Pages that hold nothing.
        free_pages: u64,
        /// Pages that running sequences hold.
        used_pages: u64,
        /// Pages kept for later requests.
        cached_pages: u64,
        /// Prompt tokens found in the cache.
        hit_tokens: u64,
        /// Cached pages dropped to make room.
        evicted_pages: u64,
    }

    /// The work on images.
    MultimodalMetrics {
        /// Images in prompts.
        images: u64,
        /// Those that the encoder ran on, because its cache lacked them.
        encoded_images: u64,
        /// Their tokens, before pruning.
        image_tokens: u64,
        /// Image tokens pruned.
        pruned_tokens: u64,
    }
}
