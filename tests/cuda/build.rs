//! Gives the library the driver's name, by which `dlopen` finds it once it is loaded.

fn main() {
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
