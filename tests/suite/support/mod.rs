pub mod client;
pub mod cluster;
pub mod crud;
pub mod load;
pub mod proxy;
pub mod server;
pub mod shell;
pub mod sites;
pub mod trio;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use client::{Client, SPACE, ids};
pub use serde_json::{Value as Json, json};
pub use server::{Server, converged, diff, mesh};

/// Long enough for a loaded machine. It is reached only when a test fails.
pub const TIMEOUT: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(started.elapsed() < TIMEOUT, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    wait_for(what, || is_so().then_some(()));
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, expected: &str) {
    assert!(text.as_ref().contains(expected), "expected {expected:?} in:\n{}", text.as_ref());
}

/// The recorded data beside the checkout.
pub fn shared(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(path);
    assert!(path.exists(), "{} is missing", path.display());
    path
}

/// A Python that has the packages of `tests/python/requirements.txt`.
pub fn python() -> std::process::Command {
    std::process::Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()))
}

/// Runs a script of `tests/python`, and returns what it prints.
#[track_caller]
pub fn run_python(script: &str, arguments: &[&str]) -> String {
    let output = python()
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python").join(script))
        .args(arguments)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The `wal_io` that sends every write through the ring, wherever the kernel allows that.
pub fn ring_or_auto() -> &'static str {
    if io_uring::IoUring::new(2).is_ok() { "io_uring" } else { "auto" }
}

/// Defines a test for each way of writing the WAL.
macro_rules! on_both_wal_paths {
    ($($test:ident),* $(,)?) => {
        mod on_io_uring {
            $(#[test] fn $test() { super::$test(crate::support::ring_or_auto()) })*
        }
        mod on_plain_calls {
            $(#[test] fn $test() { super::$test("plain") })*
        }
    };
}
pub(crate) use on_both_wal_paths;
