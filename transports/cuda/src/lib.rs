//! CUDA memory, through the driver that the program has loaded. Building needs no toolkit.
//!
//! | File | Job |
//! |---|---|
//! | `driver`, `loaded` | The driver's functions, and noticing that the program has loaded it |
//! | `gpu`, `memory` | Contexts; detecting, allocating and exporting memory to an adapter |
//! | `fragment` | `cuda_copy`: pinned host memory, through which any transport carries GPU data |
//! | `export`, `import`, `cache` | `cuda_ipc`: mapping the memory of another process on this host |
//! | `lease` | How that process takes its memory back |
//! | `copies` | Copies to and from what is mapped, which the GPU finishes by itself |
//!
//! This is no plugin. A connection's lanes are fixed when it is made, and a program may load CUDA
//! at any time after that, so `ucp` calls this crate beside whichever lanes a connection has.
//!
//! Every stream is private and non-blocking. Nothing is ordered after the program's kernels, so the
//! program synchronizes before it hands a buffer over, as it does for UCX.

mod cache;
mod copies;
mod driver;
mod export;
mod fragment;
mod gpu;
mod import;
mod lease;
mod loaded;
mod memory;

pub use crate::cache::{View, find};
pub use crate::copies::Copies;
pub use crate::export::{Export, Request, Ticket, serve};
pub use crate::fragment::Fragment;
pub use crate::gpu::{Device, Gpu, devices};
pub use crate::import::Import;
pub use crate::loaded::{has_driver, may_be_loaded, watch};
pub use crate::memory::{Allocation, Place, detect};
