//! A fuzzer's bytes, read as choices.

/// Past its end it reads as zeros, which always make the plainest choice.
pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    /// Starts at the first of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Whether every byte has been read.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The next byte.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// The next `count` bytes, or as many as there are.
    pub fn bytes(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count.min(self.0.len())).unwrap_or_default()
    }

    /// All that is left.
    pub fn rest(&mut self) -> &'a [u8] {
        self.bytes(usize::MAX)
    }

    /// A number below `limit`, from as few bytes as that takes.
    pub fn below(&mut self, limit: usize) -> usize {
        let width = (usize::BITS - (limit - 1).leading_zeros()).div_ceil(8);
        (0..width).fold(0, |number, _| number << 8 | usize::from(self.byte())) % limit
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// Picks one of `choices`.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Any number, but mostly one that is small, or beside a power of two or the maximum.
    pub fn number(&mut self) -> u64 {
        let (kind, byte) = (self.below(8), u64::from(self.byte()));
        match kind {
            0..3 => byte % 4,
            3 | 4 => byte,
            5 => (1 << (byte / 4)) + byte % 4 - 1,
            6 => !byte,
            _ => (0..7).fold(byte, |number, _| number << 8 | u64::from(self.byte())),
        }
    }

    /// `valid` after a few edits, which may be none.
    pub fn mutate(&mut self, valid: &[u8]) -> Vec<u8> {
        let mut bytes = valid.to_vec();
        for _ in 0..self.pick(&[0, 1, 1, 1, 2, 2, 4, 16]) {
            let start = self.below(bytes.len() + 1);
            let (removed, added) = match self.below(12) {
                0..3 => (1, vec![self.byte()]),
                3..6 => (1, vec![bytes.get(start).unwrap_or(&0) ^ 1 << self.below(8)]),
                6 | 7 => (1, varint(self.number())),
                8 => (8, self.number().to_le_bytes().to_vec()),
                9 => (0, bytes[start..].iter().copied().take(self.below(64)).collect()),
                10 => (self.below(16), Vec::new()),
                _ => {
                    let count = self.below(32);
                    (usize::MAX, self.bytes(count).to_vec())
                }
            };
            bytes.splice(start..bytes.len().min(start.saturating_add(removed)), added);
        }
        bytes
    }

    /// Up to `most` pieces, each one of `words`, a number, or a few bytes of any kind.
    pub fn text(&mut self, words: &[&str], most: usize) -> Vec<u8> {
        let mut text = Vec::new();
        for _ in 0..=self.below(most) {
            match self.below(16) {
                0..12 => text.extend(self.pick(words).bytes()),
                12..15 => text.extend(self.number().to_string().bytes()),
                _ => {
                    let count = 1 << self.below(5);
                    text.extend(self.bytes(count))
                }
            }
        }
        text
    }

    /// Takes text like [`Self::text`], with U+FFFD in place of bytes that are not UTF-8.
    pub fn string(&mut self, words: &[&str], most: usize) -> String {
        String::from_utf8_lossy(&self.text(words, most)).into_owned()
    }
}

/// A number as `postcard` writes it.
fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}
