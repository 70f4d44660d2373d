use std::fs;
use std::time::Duration;

use super::*;
use crate::config::{ElectionMode, Password, Secret};

const FILE: &str = "\
credentials:
  users:
    repl: {password: '007', roles: [replication]}
iproto:
  advertise:
    peer: {login: repl}
replication:
  failover: manual
  timeout: 3
groups:
  main:
    replication: {timeout: 2}
    replicasets:
      shop:
        leader: a
        instances:
          a:
            iproto:
              listen: [{uri: '0.0.0.0:1'}, {uri: 'a.example:3301'}]
            memtx: {memory: 1000000}
          b:
            iproto:
              listen: [{uri: 'unix/:{{ group_name }}/{{instance_name}}.sock'}]
            replication: {timeout: 0.5}
";

fn read_with(
    text: &str,
    name: &str,
    variables: &[(&str, &str)],
) -> Result<(Config, Process), String> {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut config) = (folder.path().join("c.yaml"), Config::default());
    fs::write(&path, text).unwrap();
    fs::write(folder.path().join("secret"), "from a file\n").unwrap();
    let variables =
        variables.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
    let process = config.read_cluster_file((&path, folder.path()), Some(name), variables);
    let shown = |error: ConfigError| error.to_string().replace(&*path.to_string_lossy(), "FILE");
    let process = process.map_err(shown)?;
    config.check().map_err(shown).map(|()| (config, process))
}

fn read(text: &str, name: &str) -> Config {
    read_with(text, name, &[]).unwrap().0
}

#[test]
fn each_instance_gets_its_scopes_its_peers_and_its_role() {
    let (a, b) = (read(FILE, "a"), read(FILE, "b"));
    assert_eq!((a.read_only, b.read_only, a.election_mode), (false, true, ElectionMode::Off));
    assert_eq!(
        [a.replication_timeout, b.replication_timeout],
        [2.0, 0.5].map(Duration::from_secs_f64)
    );
    assert_eq!((a.memtx_memory, b.memtx_memory), (Some(1_000_000), None));
    assert_eq!(
        (a.data_dir.to_str(), a.replicaset_name.as_deref()),
        (Some("var/lib/a"), Some("shop"))
    );
    let peers = Vec::from_iter(b.replication.iter().map(ToString::to_string));
    assert_eq!(peers, ["repl@a.example:3301", "repl@unix/:main/b.sock"]);
    assert_eq!(a.replication[0].login, Some(("repl".into(), Password::Given(Secret::new("007")))));

    let elective = read(&FILE.replace("manual", "election").replace("leader: a", ""), "b");
    assert_eq!((elective.read_only, elective.election_mode), (false, ElectionMode::Candidate));
    let fixed = FILE.replace("manual", "off").replace("leader: a", "");
    assert!(read(&fixed, "a").read_only);
    assert!(
        !read(&fixed.replace("memtx: {memory: 1000000}", "database: {mode: rw}"), "a").read_only
    );
}

#[test]
fn the_file_reads_the_same_however_it_is_saved() {
    let options = |text: &str| format!("{:?}", Config { cluster: None, ..read(text, "a") });
    for text in [
        FILE.replace('\n', "\r\n"),
        format!("\u{feff}---\n# A comment\n{FILE}...\n"),
        FILE.trim_end().into(),
        FILE.replace("timeout: 2", "timeout: '2'").replace("'007'", "007"),
        FILE.replace("peer: {login: repl}", "peer: {login: *user}")
            .replace("    repl:", "    &user repl:"),
        FILE.replace("replication:\n  failover", "replication: &base\n  failover")
            .replace("{timeout: 2}", "{<<: *base, timeout: 2}"),
        format!(
            "{FILE}conditional:\n- if: tarantool_version < 3.0.0 || tarantool_version > 3.3.0\n  novel: 1\n"
        ),
    ] {
        assert_eq!(options(&text), options(FILE), "{text}");
    }
}

#[test]
fn a_variable_goes_before_the_file_and_its_default_after() {
    let variables = [
        ("TT_REPLICATION_TIMEOUT", "7"),
        ("TT_MEMTX_MEMORY_DEFAULT", "5"),
        ("TT_SNAPSHOT_COUNT_DEFAULT", "9"),
        ("TT_IPROTO_LISTEN", r#"[{"uri": "c.example:1"}]"#),
        ("TT_CONFIG_CONTEXT", r#"{"word": {"from": "file", "file": "secret", "rstrip": true}}"#),
    ];
    let (config, _) =
        read_with(&FILE.replace("007", "{{ context.word }}"), "a", &variables).unwrap();
    assert_eq!(
        (config.replication_timeout.as_secs(), config.memtx_memory, config.checkpoint_count),
        (7, Some(1_000_000), 9)
    );
    assert_eq!(config.listen[0].to_string(), "c.example:1");
    assert_eq!(config.credentials.users["repl"].password, Some(Secret::new("from a file")));
    let older = [("TT_LISTEN", "d.example:1"), ("TT_MEMTX_DIR", "x"), ("TT_WAL_DIR", "./x")];
    let (config, _) = read_with(FILE, "a", &older).unwrap();
    assert_eq!(
        (config.listen[0].to_string(), config.data_dir.to_str()),
        ("d.example:1".into(), Some("x"))
    );
    let mistake = read_with(FILE, "a", &[("TT_WAL_MODE", "fast")]).unwrap_err();
    assert_eq!(
        mistake,
        "TT_WAL_MODE: wal.mode: the value must be one of the following strings: 'none', 'write', 'fsync'"
    );
}

#[test]
fn a_key_without_effect_is_named_with_its_line() {
    let (_, process) = read_with(&format!("{FILE}vinyl:\n  memory: 1\n"), "a", &[]).unwrap();
    assert!(
        matches!(&process.warnings[..], [it] if it.ends_with("line 25: vinyl has no effect here: all data is in memory"))
    );
}

#[test]
fn a_mistake_has_its_line_and_its_cause_and_never_a_password() {
    let bomb =
        (1..30).map(|n| format!("  l{n}: &l{n} [*l{0}, *l{0}]\n", n - 1)).collect::<String>();
    for (old, new, expected) in [
        (
            "  timeout: 3",
            "  timout: 3",
            "line 9: unknown key \"replication.timout\"; did you mean 'replication.timeout'?",
        ),
        ("  timeout: 3", "\ttimeout: 3", "line 9: this is not YAML"),
        ("  timeout: 3", "  failover: off", "line 9: the key \"failover\" comes twice"),
        ("1000000", "1GB", "line 20: memtx.memory must be a number"),
        ("leader: a", "leader: c", "line 15: the leader must be an instance of 'shop'"),
        ("        leader", "      leader", "this is not YAML"),
        ("manual", "election", "line 15: leader goes with 'replication.failover: manual'"),
        ("manual", "supervised", "line 8: lycosa has no failover coordinator"),
        ("group_name", "name", "line 23: a template must name"),
        ("a.example:3301", "0.0.0.0:2", "line 17: nobody can reach 'a'"),
        ("roles: [replication]", "role: x", "line 3: credentials.users.repl.role: unknown key"),
        ("'007'", "*007", "line 3: this alias has no anchor"),
        (
            "groups:",
            "wal: {dir: /x}\ngroups:",
            "line 10: lycosa keeps its xlogs beside its snapshots",
        ),
        ("groups:", "config: {etcd: {prefix: /}}\ngroups:", "line 10: config.etcd cannot be used"),
        ("groups:", &format!("labels:\n  l0: &l0 x\n{bomb}groups:"), "may have 1000000 values"),
        ("          a:", "          c:", "give --name with one of its instances: b, c"),
    ] {
        let mistake = read_with(&FILE.replace(old, new), "a", &[]).unwrap_err();
        assert!(mistake.contains(expected) && !mistake.contains("007"), "{new}: {mistake}");
    }
}

#[test]
fn the_roles_of_sharding_give_storages_and_routers_one_topology() {
    let text = FILE
        .replace("leader: a", "leader: a\n        sharding: {roles: [storage], weight: 2}")
        + "      front:\n        sharding: {roles: [router]}\n        instances: {r: {}}\n";
    let (storage, router) = (read(&text, "b"), read(&text, "r"));
    assert!(router.is_router && storage.sharding == router.sharding);
    let own = storage.shard_identity().unwrap();
    let (set, member) = storage.entries_of(&own);
    assert_eq!((set.weight, set.is_elective, set.members.len()), (2.0, true, 2));
    assert_eq!(member.address.to_string(), "repl@unix/:main/b.sock");
}

#[test]
fn an_applications_own_values_have_the_types_that_tarantool_gives_them() {
    let node = yaml::parse("[No, no, 0x10, !!str 12, 1.5, {1: a}, ~]", Place::Line).unwrap();
    let expected = ("No", false, 16, "12", 1.5, BTreeMap::from([(1, "a")]), ());
    assert_eq!(
        crate::proto::msgpack::serialize(&node),
        crate::proto::msgpack::serialize(&expected)
    );
}
