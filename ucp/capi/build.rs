//! Gives the library the name under which programs ask for UCX's.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // The fork handlers that it installs cannot be taken back.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
