use std::io::Write;

use serde_json::json;

use super::*;
use crate::proto::{Code, msgpack};

fn from_file(text: &str) -> Result<Config, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let mut config = Config::default();
    config.read_file(file.path()).map(|()| config).map_err(|error| error.to_string())
}

fn peers(config: &Config) -> Vec<String> {
    config.replication.iter().map(Address::to_string).collect()
}

#[test]
fn a_file_may_have_a_byte_order_mark_crlf_a_lone_address_and_a_bare_port() {
    let text = "\u{feff}listen = 3302\r\nreplication = \"a:b@h:1\"\r\nreplication_timeout = 2\r\nwal_mode = \"FSYNC\"\r\n";
    let config = from_file(text).unwrap();
    assert_eq!(config.listen[0].endpoint, Endpoint::Tcp { host: None, port: 3302 });
    assert_eq!(peers(&config), ["a@h:1"]);
    assert_eq!(
        (config.replication_timeout, config.wal_mode),
        (Duration::from_secs(2), WalMode::Fsync)
    );
}

#[test]
fn a_mistake_in_a_file_is_named_with_its_line_and_never_with_a_password() {
    for (text, expected) in [
        ("\nwal_mod = 'write'", "line 2: unknown option 'wal_mod'; did you mean 'wal_mode'?"),
        ("read-only = true", "did you mean 'read_only'?"),
        ("\n\nreplication = [bob:hunter2@h:1]", "line 3: "),
        ("replication = ['h:1', 'bob:hunter2']", "address 2: it does not end in a port"),
        ("replication_timeout = 0", "must be a positive number"),
        ("replication_timeout = 0.0001", "0.001 seconds or more"),
        ("replication_timeout = nan", "a number of seconds"),
        ("wal_max_size = '1 GB'", "with no unit"),
        ("box.cfg{\n  listen = 1,\n  wal_dir = 'x', pid_file = 'y'\n}", "this is Lua"),
        ("box.cfg{wal_dir = 'x', pid_file = 'y'}", "do not apply here: wal_dir, pid_file"),
        ("wal_dir = 'x'\nlog = 'y'", "line 1: Tarantool's option 'wal_dir' does not apply here"),
        ("wal_dir = 'x'\nlog = 'y'", "do not apply here: log"),
        ("listen = 3301,", "leave out the comma"),
        ("replication = {'bob:hunter2@h:1'}", "a list in [ ]"),
        ("memtx_memory = 128 * 1024", "no arithmetic"),
        ("listen = 127.0.0.1:3301", "in quotes"),
        ("[box]\nlisten = 1", "remove the section 'box'"),
    ] {
        let error = from_file(text).unwrap_err();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_list_in_text_is_split_at_commas_but_not_inside_a_password() {
    for text in ["a:p,w@h:1, [::1]:2,", r#"["a:p,w@h:1", "[::1]:2"]"#] {
        let mut config = Config::default();
        config.set("replication", text).unwrap();
        assert_eq!(peers(&config), ["a@h:1", "[::1]:2"]);
        assert_eq!(config.replication[0].login.as_ref().unwrap().1.get().unwrap().expose(), "p,w");
        assert!(!format!("{config:?}").contains("p,w"));
    }
}

#[test]
fn a_bad_address_is_not_swallowed_by_the_one_after_it() {
    for text in ["db1,db2:3301", "a:b@db1,a:b@db2:3301", "db1,a:b@db2:3301"] {
        let error = Config::default().set("replication", text).unwrap_err().to_string();
        assert!(error.contains("address 1: it does not end in a port"), "{text}: {error}");
    }
}

#[test]
fn a_misspelt_variable_is_refused_and_an_unrelated_one_is_not() {
    let read = |name: &str| Config::default().read_variables([(name.to_owned(), "1".to_owned())]);
    ["LYCOSA_SERVICE_PORT", "LYCOSA_HOME"]
        .into_iter()
        .for_each(|name| assert_eq!(read(name).unwrap(), [name]));
    assert!(
        read("LYCOSA_READONLY").unwrap_err().to_string().contains("did you mean LYCOSA_READ_ONLY?")
    );
    assert!(
        read("LYCOSA_ADMIN_PASWORD").unwrap_err().to_string().contains("LYCOSA_ADMIN_PASSWORD?")
    );
}

#[test]
fn a_call_changes_live_options_only_and_nil_restores_a_default() {
    let call = |config: &Config, map| {
        let identity = Identity {
            instance: InstanceUuid::random(),
            name: None,
            replicaset: None,
            replicaset_name: None,
        };
        config
            .changed_by_call(Form::Box, &msgpack::serialize(&json!([map])), &identity)
            .map(|(config, _)| config)
    };
    let config = call(&Config::default(), json!({"read_only": true, "wal_mode": "fsync"})).unwrap();
    assert!(config.read_only);
    assert!(!call(&config, json!({"read_only": null})).unwrap().read_only);
    assert_eq!(call(&config, json!({"wal_mode": "none"})).unwrap_err().code, Code::RELOAD_CFG);
    assert_eq!(call(&config, json!({"read_only": 7})).unwrap_err().code, Code::CFG);
    assert_eq!(call(&config, json!("read_only")).unwrap_err().code, Code::ILLEGAL_PARAMS);
}

#[test]
fn a_mistake_within_sharding_is_reported_with_its_own_line() {
    let good = "[sharding.a.replicas]\na1 = { uri = 1 }\n\n[sharding.b.replicas.b1]\nuri = 2\n";
    for (text, expected) in [
        (
            format!("{good}wal_mode = 'fsync'"),
            "line 6: Incorrect value for option 'sharding': b.replicas.b1.wal_mode: it is a top",
        ),
        (
            good.replace('2', "'u:hunter2@x'"),
            "line 5: Incorrect value for option 'sharding': b.replicas.b1.uri: address 1",
        ),
        (
            good.replace("uri = 1", ""),
            "line 2: Incorrect value for option 'sharding': a.replicas.a1: it needs a uri",
        ),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let error = Config::default().read_file(file.path()).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_manual_lists_every_option_with_its_default() {
    let manual = include_str!("../../docs/configuration.md");
    for OptionInfo { name, default, is_live, .. } in Config::OPTIONS {
        let default = if default.is_empty() { "unset".to_owned() } else { format!("`{default}`") };
        let row = format!("| `{name}` | {default} | {} |", if *is_live { "yes" } else { "no" });
        assert!(manual.contains(&row), "{row}");
    }
}
