//! What Tarantool 3's file asks of the process: its directory, its log's file, and its pid file.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use lycosa::internal::Process;
use lycosa::internal::interpreter::LogSettings;

use crate::{Outcome, log};

fn failed(key: &str, path: &Path) -> impl FnOnce(io::Error) -> String {
    move |cause| format!("cannot use {}: {cause}; check {key}", path.display())
}

fn make_room_for(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub fn enter(Process { work_dir, run_dir, pid_file, .. }: &Process) -> Outcome {
    let entered = fs::create_dir_all(work_dir).and_then(|()| env::set_current_dir(work_dir));
    entered.map_err(failed("process.work_dir", work_dir))?;
    // Tarantool makes both, so a socket of iproto.listen may count on either.
    fs::create_dir_all(run_dir).map_err(failed("console.socket", run_dir))?;
    Ok(make_room_for(pid_file).map_err(failed("process.pid_file", pid_file))?)
}

pub fn open_log(process: &Process) -> Outcome {
    let Some(path) = &process.log_file else { return Ok(()) };
    let settings = LogSettings { file: Some(path.clone()), ..LogSettings::default() };
    Ok(make_room_for(path)
        .and_then(|()| log::configure(settings))
        .map_err(failed("log.file", path))?)
}

/// The file goes when this does.
pub struct PidFile(PathBuf);

impl PidFile {
    pub fn write(Process { pid_file, work_dir, .. }: &Process) -> Outcome<Self> {
        let path = work_dir.join(pid_file);
        let written = fs::write(&path, std::process::id().to_string());
        written.map_err(failed("process.pid_file", &path))?;
        Ok(Self(path))
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}
