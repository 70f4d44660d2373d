//! The commands of `docs/sharding.md`, as they stand there but for the addresses.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use rustix::process::{Pid, Signal, kill_process_group};

use super::*;
use crate::support::server::unused_address;

#[test]
#[ignore = "needs Python with the package tarantool"]
fn the_manual_takes_one_replica_set_to_a_sharded_cluster() {
    let (manual, folder) =
        (include_str!("../../../docs/sharding.md"), tempfile::tempdir().unwrap());
    let blocks = |kind: &'static str| {
        manual.split(kind).skip(1).map(|block| block.split_once("```").unwrap().0)
    };
    let mut script = blocks("```sh\n").collect::<String>();
    for port in 3300..=3304 {
        let address = unused_address();
        let (host, number) = address.split_once(':').unwrap();
        script = script
            .replace(&format!("127.0.0.1:{port}"), &address)
            .replace(&format!("\"127.0.0.1\", {port}"), &format!("\"{host}\", {number}"));
    }
    let (binary, python) =
        (Path::new(env!("CARGO_BIN_EXE_lycosa")), python().get_program().to_owned());
    let path = [binary, python.as_ref()].into_iter().filter_map(Path::parent).map(Path::to_owned);
    let path =
        env::join_paths(path.chain(env::split_paths(&env::var_os("PATH").unwrap()))).unwrap();
    let [output, log] = ["output", "log"].map(|name| folder.path().join(name));
    let mut shell = Command::new("bash");
    shell
        .args(["-ec", &script])
        .env_clear()
        .env("PATH", path)
        .current_dir(&folder)
        .process_group(0)
        .stdin(Stdio::null());
    let mut shell = shell
        .stdout(fs::File::create(&output).unwrap())
        .stderr(fs::File::create(&log).unwrap())
        .spawn()
        .unwrap();
    let status = shell.wait().unwrap();
    _ = kill_process_group(Pid::from_child(&shell), Signal::KILL);

    assert!(status.success(), "{}", fs::read_to_string(log).unwrap());
    assert!(blocks("```text\n").count() >= 2);
    blocks("```text\n").for_each(|shown| assert_has(fs::read_to_string(&output).unwrap(), shown));
}
