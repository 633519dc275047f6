//! Answers that came after their requests had ended, which are kept for a retry.
//!
//! The offer behind such an answer has succeeded, so its producer cannot give the tensor again.

use foldhash::fast::RandomState;
use hashlink::LinkedHashMap;

use crate::producer::Key;
use crate::{Result, Tensor};

const MAX_KEYS: usize = 4096;

/// What a request asks for: the peer, the step and name, and the GPU on which the result is to be.
pub(crate) type Wish = (u64, Key, Option<u32>);

pub(crate) struct LateAnswers {
    answers: LinkedHashMap<Wish, Vec<Result<Tensor>>, RandomState>,
    bytes: usize,
    max_bytes: usize,
}

impl LateAnswers {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self { answers: LinkedHashMap::default(), bytes: 0, max_bytes }
    }

    /// Keeps `answer`, and drops the oldest others that exceed a limit.
    pub(crate) fn keep(&mut self, wish: Wish, answer: Result<Tensor>) {
        self.bytes += size(&answer);
        while (self.bytes > self.max_bytes || self.answers.len() >= MAX_KEYS)
            && let Some((_, oldest)) = self.answers.pop_front()
        {
            self.bytes -= oldest.iter().map(size).sum::<usize>();
        }
        self.answers.entry(wish).or_insert_with(Vec::new).push(answer);
    }

    #[inline]
    pub(crate) fn take(&mut self, wish: &Wish) -> Option<Result<Tensor>> {
        let mut answers = (!self.answers.is_empty()).then(|| self.answers.remove(wish))??;
        let oldest = answers.remove(0);
        self.bytes -= size(&oldest);
        if !answers.is_empty() {
            self.answers.insert(wish.clone(), answers);
        }
        Some(oldest)
    }

    pub(crate) fn remove_step(&mut self, step: u64) {
        self.answers.retain(|(_, key, _), _| key.step != step);
        self.bytes = self.answers.values().flatten().map(size).sum();
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.max_bytes);
    }
}

fn size(answer: &Result<Tensor>) -> usize {
    answer.as_ref().map_or(0, |tensor| tensor.metadata.length)
}
