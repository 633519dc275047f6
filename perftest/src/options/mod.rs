//! What the user asks for: flags, batch files and plans, and the parameters made from them.

pub(crate) mod arguments;
pub(crate) mod geometry;
pub(crate) mod parameters;
pub(crate) mod plan;
pub(crate) mod scenario;
pub(crate) mod segments;
pub(crate) mod selection;
pub(crate) mod traffic;
