//! A tensor's type, shape and length, and the rules between them.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{ElementType, Error, MAX_RANK, Result};

/// Metadata that comes from a peer must pass [`Self::check`] before it is used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Metadata {
    pub element: ElementType,
    pub shape: SmallVec<[usize; 4]>,
    /// The length of the data in bytes.
    pub length: usize,
    pub is_dead: bool,
}

impl Metadata {
    /// Without a `length`, the length is computed from the shape.
    pub(crate) fn new(
        element: ElementType,
        shape: &[usize],
        length: Option<usize>,
    ) -> Result<Self> {
        let length = length.map_or_else(|| length_of(element, shape), Ok)?;
        let metadata = Self { element, shape: shape.into(), length, is_dead: false };
        metadata.check().map(|()| metadata)
    }

    pub(crate) fn dead() -> Self {
        Self { element: ElementType::U8, shape: [0][..].into(), length: 0, is_dead: true }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (element, found) = (self.element, self.length);
        let expected = length_of(element, &self.shape)?;
        if element.size().is_some() && expected != found {
            return Err(Error::WrongLength {
                element,
                shape: self.shape.to_vec(),
                expected,
                found,
            });
        }
        if self.is_dead && found > 0 {
            return Err(Error::protocol(format!("a dead tensor of {found} bytes")));
        }
        Ok(())
    }
}

/// The bytes of a shape. Its other dimensions must not overflow even if one is zero, because a view
/// computes strides from them.
fn length_of(element: ElementType, shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(Error::RankTooHigh { rank: shape.len() });
    }
    let size = element.size().unwrap_or(1);
    let span = shape.iter().try_fold(size, |span, &extent| span.checked_mul(extent.max(1)));
    match span.filter(|&span| isize::try_from(span).is_ok()) {
        None => Err(Error::ShapeOverflows { shape: shape.to_vec() }),
        Some(_) if shape.contains(&0) || element.size().is_none() => Ok(0),
        Some(span) => Ok(span),
    }
}
