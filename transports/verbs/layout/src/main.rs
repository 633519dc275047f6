//! Compares every size, offset and constant of `uct_verbs::sys` with what `rdma-sys` has made of
//! the headers. `build.rs` lists them.

use std::mem::{MaybeUninit, offset_of};
use std::process::ExitCode;

use uct_verbs::sys as ours;

mod theirs {
    pub use rdma_sys::*;

    /// `rdma-sys` leaves out the enumerations that have no name, so these come from the header.
    #[allow(dead_code, non_camel_case_types)]
    pub mod nameless {
        include!(concat!(env!("OUT_DIR"), "/nameless.rs"));
    }

    /// Two enumerations share the prefix `IBV_WC_`.
    pub mod completions {
        pub use rdma_sys::ibv_wc_opcode::*;
        pub use rdma_sys::ibv_wc_status::*;
    }
}

/// What is compared, our number, and theirs.
type Fact = (&'static str, i64, i64);

macro_rules! constant {
    ($facts:ident, $name:ident, $theirs:expr) => {
        $facts.push((stringify!($name), ours::$name as i64, $theirs as i64))
    };
}

macro_rules! structure {
    ($facts:ident, $name:ident, $theirs:ident) => {
        structure!($facts, $name, $theirs, size_of::<ours::$name>())
    };
    ($facts:ident, $name:ident, $theirs:ident, $size:expr) => {
        $facts.extend([
            (
                concat!("the size of ", stringify!($name)),
                $size as i64,
                size_of::<theirs::$theirs>() as i64,
            ),
            (
                concat!("the alignment of ", stringify!($name)),
                align_of::<ours::$name>() as i64,
                align_of::<theirs::$theirs>() as i64,
            ),
        ])
    };
}

/// Compares a structure that may be longer in our binding.
macro_rules! growing_structure {
    ($facts:ident, $name:ident, $theirs:ident) => {
        let size = size_of::<ours::$name>().min(size_of::<theirs::$theirs>());
        structure!($facts, $name, $theirs, size)
    };
}

macro_rules! field {
    ($facts:ident, $name:ident.$field:ident, $theirs:ident.$their_field:ident) => {
        $facts.extend([
            (
                concat!("the offset of ", stringify!($name.$field)),
                offset_of!(ours::$name, $field) as i64,
                offset_of!(theirs::$theirs, $their_field) as i64,
            ),
            (
                concat!("the size of ", stringify!($name.$field)),
                field_size!(ours::$name, $field),
                field_size!(theirs::$theirs, $their_field),
            ),
        ])
    };
}

macro_rules! field_size {
    ($type:ty, $field:ident) => {{
        let whole = MaybeUninit::<$type>::uninit();
        // SAFETY: The field is inside `whole`, and is not read.
        pointee_size(unsafe { &raw const (*whole.as_ptr()).$field })
    }};
}

fn pointee_size<T>(_: *const T) -> i64 {
    size_of::<T>() as i64
}

fn main() -> ExitCode {
    let mut facts = Vec::<Fact>::new();
    include!(concat!(env!("OUT_DIR"), "/facts.rs"));

    let count = facts.len();
    facts.retain(|(_, ours, theirs)| ours != theirs);
    for (what, ours, theirs) in &facts {
        println!("{what} is {ours} here, and {theirs} in rdma-sys");
    }
    println!("{} of {count} sizes, offsets and constants agree", count - facts.len());
    if facts.is_empty() && count > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
