//! Gives the library UCX's soname, which is the name that programs were linked against.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // The library installs fork handlers, which cannot be removed, so it must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
