//! What the kernel says of a server's process.

use std::fs;
use std::time::Duration;

use crate::support::Server;

pub trait Process {
    fn id(&self) -> u32;
}

impl Process for Server {
    fn id(&self) -> u32 {
        self.pid().as_raw_pid() as u32
    }
}

fn path(server: &impl Process, name: &str) -> String {
    format!("/proc/{}/{name}", server.id())
}

/// Gives the time that its threads with this name have run.
pub fn thread_time(server: &impl Process, name: &str) -> Duration {
    let time_of = |task: fs::DirEntry| {
        let read = |file| fs::read_to_string(task.path().join(file)).ok();
        read("comm").filter(|own| own.trim_end() == name)?;
        Some(Duration::from_nanos(read("schedstat")?.split(' ').next()?.parse().ok()?))
    };
    fs::read_dir(path(server, "task")).unwrap().flatten().filter_map(time_of).sum()
}

/// User and system time of all its threads, the ring's workers and those that have ended included.
pub fn cpu_time(server: &impl Process) -> Duration {
    let stat = fs::read_to_string(path(server, "stat")).unwrap();
    let after_name = stat.rsplit_once(") ").unwrap().1.split(' ');
    let ticks: u64 = after_name.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum();
    Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

fn status_bytes(server: &impl Process, name: &str) -> f64 {
    let status = fs::read_to_string(path(server, "status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    1024.0 * line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>().unwrap()
}

pub fn resident_bytes(server: &impl Process) -> f64 {
    status_bytes(server, "VmRSS")
}

/// The most that it has had resident.
pub fn peak_bytes(server: &impl Process) -> f64 {
    status_bytes(server, "VmHWM")
}

/// Makes the peak what is resident now, and returns that.
pub fn reset_peak(server: &impl Process) -> f64 {
    fs::write(path(server, "clear_refs"), "5").unwrap();
    resident_bytes(server)
}
