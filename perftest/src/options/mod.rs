//! What the user asks for: flags, batch files and plans, and the parameters made from them.
#![forbid(unsafe_code)]

pub(crate) mod arguments;
pub(crate) mod geometry;
pub(crate) mod parameters;
pub(crate) mod plan;
pub(crate) mod scenario;
pub(crate) mod segments;
pub(crate) mod selection;
pub(crate) mod traffic;

pub(crate) use self::arguments::batch::{Batch, Job};
pub(crate) use self::arguments::{
    Arguments, CompareFlags, Figure, NO_GPU_KERNELS, ONLY_CUDA, PlanFlags, Role, Schedule,
};
pub(crate) use self::geometry::Geometry;
pub(crate) use self::parameters::{Layout, MemoryType, Parameters, Side, ThreadMode, WaitMode};
pub(crate) use self::scenario::{Mode, Scenario, Settings};
pub(crate) use self::segments::Segments;
pub(crate) use self::selection::Selection;
pub(crate) use self::traffic::{Completion, MAX_SUBFLOWS, Spec};
