//! Builds LuaJIT from its vendored source, for the feature `lua`.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    #[cfg(feature = "lua")]
    build_luajit();
}

/// mlua-sys could build it too, but has no way to pass this option. Without it, a compiled loop cannot be stopped.
#[cfg(feature = "lua")]
#[expect(unsafe_code)]
fn build_luajit() {
    const SHIM: &str = "src/lua/vm/shim.c";
    println!("cargo:rerun-if-changed={SHIM}");
    // The shim has its own of this function. `make` runs two directories below this file.
    let header =
        std::path::Path::new(&std::env::var_os("OUT_DIR").expect("Cargo sets it")).join("weak.h");
    std::fs::write(header, "#ifndef __ASSEMBLER__\n#pragma weak lj_str_find\n#endif\n")
        .expect("OUT_DIR is writable");
    let flags = std::env::var("TARGET_CFLAGS").unwrap_or_default() + " -include ../../weak.h";
    // SAFETY: this process has one thread.
    unsafe { std::env::set_var("TARGET_CFLAGS", flags + " -DLUAJIT_ENABLE_CHECKHOOK") };
    let luajit = luajit_src::Build::new().debug(false).build();
    let source = luajit.lib_dir().with_file_name("luajit-build").join("src");
    cc::Build::new().file(SHIM).include(source).opt_level(2).warnings(false).compile("lycosa_shim");
    luajit.print_cargo_metadata();
}
