//! How much memory this process may count on.

use std::fs;
use std::path::Path;

/// Half of it: the rest is for read views, replies, the page cache and the allocator's slack.
pub fn default_quota() -> usize {
    let system = rustix::system::sysinfo();
    let machine = system.totalram as usize * system.mem_unit as usize;
    cgroup_limit(
        Path::new("/sys/fs/cgroup"),
        &fs::read_to_string("/proc/self/cgroup").unwrap_or_default(),
    )
    .unwrap_or(machine)
    .min(machine)
        / 2
}

/// The lowest limit on this process's cgroup or any above it, under either version of cgroups.
fn cgroup_limit(root: &Path, memberships: &str) -> Option<usize> {
    let hierarchies =
        memberships.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => Some((root.to_owned(), group, "memory.max")),
            [_, "memory", group] => Some((root.join("memory"), group, "memory.limit_in_bytes")),
            _ => None,
        });
    let files = hierarchies.flat_map(|(root, group, file)| {
        Path::new(group.trim_start_matches('/'))
            .ancestors()
            .map(move |group| root.join(group).join(file))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_a_parent_group_counts() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("pod/node")).unwrap();
        fs::write(root.path().join("pod/node/memory.max"), "max\n").unwrap();
        assert_eq!(cgroup_limit(root.path(), "0::/pod/node\n"), None);
        fs::write(root.path().join("pod/memory.max"), "4096\n").unwrap();
        assert_eq!(cgroup_limit(root.path(), "0::/pod/node\n"), Some(4096));
    }
}
