//! Running the commands of the manual, as they stand there but for the addresses.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::{python, wait_for};

/// The content of each fenced block of this kind.
pub fn blocks<'a>(page: &'a str, kind: &str) -> Vec<&'a str> {
    page.split(&format!("```{kind}\n"))
        .skip(1)
        .map(|block| block.split_once("```").unwrap().0)
        .collect()
}

/// A directory for scripts. What they leave running ends with it.
pub struct Shell {
    folder: TempDir,
    path: Vec<PathBuf>,
    replacements: Vec<(String, String)>,
    groups: Vec<Pid>,
}

impl Shell {
    /// The addresses stand for 127.0.0.1 with the ports from `first_port` on.
    pub fn new(first_port: u16, addresses: impl IntoIterator<Item = String>) -> Self {
        let replacements = (first_port..).zip(addresses).flat_map(|(port, address)| {
            let (host, number) = address.split_once(':').unwrap();
            [
                (format!("\"127.0.0.1\", {port}"), format!("\"{host}\", {number}")),
                (format!("127.0.0.1:{port}"), address),
            ]
        });
        let path = env::split_paths(&env::var_os("PATH").unwrap()).collect();
        let shell = Self {
            folder: tempfile::tempdir().unwrap(),
            path,
            replacements: replacements.collect(),
            groups: Vec::new(),
        };
        shell.preferring(env!("CARGO_BIN_EXE_lycosa")).preferring(python().get_program())
    }

    pub fn preferring(mut self, program: impl AsRef<Path>) -> Self {
        self.path.splice(
            ..0,
            program.as_ref().parent().filter(|folder| folder.is_dir()).map(Path::to_owned),
        );
        self
    }

    pub fn replacing(mut self, text: &str, by: &str) -> Self {
        self.replacements.push((text.into(), by.into()));
        self
    }

    /// Returns what all its scripts have printed.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        let script = self
            .replacements
            .iter()
            .fold(script.to_owned(), |script, (text, by)| script.replace(text, by));
        let append = |name| {
            File::options().create(true).append(true).open(self.folder.path().join(name)).unwrap()
        };
        let mut bash = Command::new("bash");
        bash.args(["-ec", &script])
            .env_clear()
            .env("PATH", env::join_paths(&self.path).unwrap())
            .current_dir(&self.folder);
        let mut bash = bash
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(append("output"))
            .stderr(append("log"))
            .spawn()
            .unwrap();
        self.groups.push(Pid::from_child(&bash));
        assert!(wait_for("a script to end", || bash.try_wait().unwrap()).success(), "{script}");
        self.read("output")
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join(name)).unwrap_or_default()).into()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.groups.iter().for_each(|group| _ = kill_process_group(*group, Signal::KILL));
        if thread::panicking() {
            eprintln!(
                "---- the scripts' log ----\n{}\n---- their output ----\n{}",
                self.read("log"),
                self.read("output")
            );
        }
    }
}
