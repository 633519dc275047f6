//! The types of a tensor's elements.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};
use serde::{Deserialize, Serialize};

use crate::{Complex, bf16, f16};

/// A Rust type that a tensor can hold.
pub trait Element: NoUninit + CheckedBitPattern + private::Sealed {
    /// The type's name in a tensor's metadata.
    const TYPE: ElementType;
}

mod private {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($name:ident: $type:ty),*) => {
        /// What a tensor's bytes hold.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum ElementType {
            /// Bytes in an encoding of the program's choice. The shape does not fix their number.
            Serialized,
            $(#[doc = concat!("`", stringify!($type), "`.")] $name,)*
        }

        impl ElementType {
            /// The bytes in one element. A serialized value has no fixed size.
            pub const fn size(self) -> Option<usize> {
                match self {
                    Self::Serialized => None,
                    $(Self::$name => Some(size_of::<$type>()),)*
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    Self::Serialized => "a serialized value",
                    $(Self::$name => stringify!($type),)*
                })
            }
        }

        $(impl private::Sealed for $type {}
        impl Element for $type {
            const TYPE: ElementType = ElementType::$name;
        })*
    };
}

// A type's place in this list is its number on the wire.
elements!(
    Bool: bool, U8: u8, U16: u16, U32: u32, U64: u64, I8: i8, I16: i16, I32: i32, I64: i64,
    F16: f16, Bf16: bf16, F32: f32, F64: f64, Complex64: Complex<f32>, Complex128: Complex<f64>
);
