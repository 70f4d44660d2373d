//! Looking at and changing the schema by commands, and the help that lists those.

use std::fs::File;
use std::io::Write;

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::operations::{fail, lycosa_with, succeed};
use crate::support::server::{Program, lycosa_command};
use crate::support::*;

/// The node goes after the command's name.
fn words<'a>(node: &'a str, line: &'a str) -> Vec<&'a str> {
    let mut words = Vec::from_iter(line.split(' '));
    words.insert(1, node);
    words
}

fn the_schema_commands_work(program: Program) {
    let server = Server::new(program).started();
    let node = &server.uri();
    let run = |line: &str| succeed(&words(node, line));
    let refuse = |line: &str, complaint: &str| fail(&words(node, line), 1, complaint);
    let report = |line: &str| run(&format!("{line} --json")).parse::<Json>().unwrap();
    run("create-space spiders id:unsigned name:string");
    run("create-index spiders name");
    for tuple in [r#"[1,"wolf"]"#, r#"[2,"wolf"]"#, r#"[7,"crab"]"#] {
        run(&format!("put spiders {tuple}"));
    }
    for (query, count) in [("", "3\n"), (" wolf --index name", "2\n"), (" 2 --iterator gt", "1\n")]
    {
        assert_eq!(run(&format!("count spiders{query}")), count);
    }

    let before = report("describe spiders");
    for more in [" legs:unsigned?", " --auto-increment", " --key name", "?"] {
        refuse(
            &format!("create-space spiders id:unsigned name:string{more}"),
            "lycosa alter-space",
        );
    }
    refuse("alter-space spiders --add legs:unsigned", "add a field as optional");
    refuse("alter-space spiders --change id:unsigned?", "in the index \"primary\"");
    refuse("alter-space spiders --change id:string", "only while the space is empty");
    refuse("alter-space spiders --auto-increment --expire-by id --yes", "is no time");
    refuse("create-space others id:unsigned --auto-increment --expire-by id", "is no time");
    refuse("alter-space spiders --change nam:string", "the fields are id, name");
    assert_eq!(report("describe spiders"), before);

    run(
        "alter-space spiders --rename-field name=family --change family:string? --change id:integer",
    );
    for _ in 0..2 {
        run("alter-space spiders --add legs:unsigned? --auto-increment");
    }
    assert_eq!(run("put spiders [null,null,8]"), "[8, null, 8]\n");
    run("put spiders [-1]");
    refuse("alter-space spiders --change family:string", "fill it in first");
    assert_eq!(
        run("describe spiders"),
        "spiders: id 512, 5 rows

FIELD   TYPE      OPTIONAL  DEFAULT
id      integer   no        auto-increment
family  string    yes
legs    unsigned  yes

INDEX    TYPE  UNIQUE  KEY
primary  TREE  yes     id
name     TREE  no      family
"
    );

    lycosa_with(&["create-user", node, "guide"], "word\n");
    run("grant guide --write spiders");
    run("rename-space spiders wolves");
    let right =
        json!({"user": "guide", "type": "space", "name": "wolves", "rights": ["read", "write"]});
    assert!(report("grants guide")["grants"].as_array().unwrap().contains(&right));
    let guide = json!({"name": "guide", "type": "user", "has_password": true, "roles": ["public"]});
    assert_eq!(report("users")["users"].as_array().unwrap().last(), Some(&guide));
    refuse("grants gide", "there is no user");
    let as_guide = &format!("guide:word@{}", server.address);
    assert_has(succeed(&["spaces", as_guide]), "wolves");
    assert_eq!(lycosa_with(&["import", as_guide, "--space", "wolves"], r#"{"legs": 6}"#).0, 0);
    for (query, count) in [("", "6\n"), (" wolf --index name", "2\n"), (" 99", "0\n")] {
        assert_eq!(succeed(&words(as_guide, &format!("count wolves{query}"))), count);
    }
    assert_has(succeed(&["spaces", &server.address]), "only what guest may see");
    fail(&["drop-space", as_guide, "wolves", "--yes"], 1, "denied");

    // The old name's sequence has gone with it.
    run("create-space spiders id:unsigned --auto-increment");
    assert_eq!(run("put spiders [null]"), "[1]\n");
    refuse("rename-space spiders wolves", "already");
    refuse("drop-index wolves primary", "drop-space");
    run("drop-index wolves name");
    for command in ["truncate", "drop-space"] {
        refuse(&format!("{command} wolves"), "the 6 tuples of \"wolves\"");
        refuse(&format!("{command} _user --yes"), "a system space");
        refuse(&format!("{command} Wolves --yes"), "there is no space");
    }
    assert_eq!(
        run("spaces"),
        "NAME      ID  ROWS  INDEXES  PROPERTIES\nspiders  513     1  primary\nwolves   512     6  primary\n"
    );
    run("truncate spiders --yes");
    run("alter-space spiders --sync");
    assert_eq!(report("describe spiders")["properties"], json!(["synchronous"]));
    run("alter-space spiders --async");
    run("drop-space spiders");
    run("drop-space wolves --yes");
    assert_eq!(report("spaces"), json!({"spaces": []}));
    assert_eq!(server.client().tuples(284), [Json::Null; 0]);
    assert!(!run("grants guide").contains("space"));

    run("create-space webs id:unsigned size:unsigned");
    run("create-index webs both size id");
    run("alter-space webs --change id:string --change size:boolean?");
    assert_eq!(run(r#"put webs ["a",null]"#), "[\"a\", null]\n");
    refuse("put webs [1,true]", "expected string");
}

#[test]
fn the_schema_commands_work_on_lycosa() {
    the_schema_commands_work(Program::Lycosa);
}

#[test]
#[ignore = "needs Tarantool"]
fn the_schema_commands_work_on_tarantool_2() {
    the_schema_commands_work(Program::Tarantool("tarantool".into()));
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn the_schema_commands_work_on_tarantool_3() {
    the_schema_commands_work(Program::Tarantool(std::env::var_os("TARANTOOL_BIN").unwrap()));
}

#[test]
fn a_drop_that_is_refused_leaves_all_there_was_and_an_alteration_keeps_what_it_does_not_name() {
    let server = Server::lycosa().started();
    let node = &server.data_dir().display().to_string();
    server.client().eval(
        "local price = {'price', 'decimal', default = require('decimal').new('1.50')}
        local parent = box.schema.space.create('parent', {format = {{'id', 'unsigned'}, price}})
        parent:create_index('primary')
        box.schema.func.create('twice', {body = 'function(t) return {2 * t[1]} end', is_deterministic = true, is_sandboxed = true})
        parent:create_index('twice', {func = 'twice', parts = {{1, 'unsigned'}}})
        parent:create_index('text', {parts = {{3, 'string', collation = 'unicode_ci', is_nullable = true}}})
        parent:insert{1}
        local key = {'id', 'unsigned', foreign_key = {space = 'parent', field = 'id'}}
        box.schema.space.create('child', {format = {key}}):create_index('primary')",
    );
    let before = succeed(&["describe", node, "parent"]);
    assert_has(&before, "[3] collate unicode_ci");
    fail(&["drop-space", node, "parent", "--yes"], 1, "foreign key");
    assert_eq!(succeed(&["describe", node, "parent"]), before);
    succeed(&["alter-space", node, "parent", "--rename-field", "price=cost"]);
    assert_eq!(succeed(&["put", node, "parent", "[2]"]), "[2, {\"$dec\": \"1.50\"}]\n");
    for space in ["child", "parent"] {
        succeed(&["drop-space", node, space, "--yes"]);
    }
}

#[test]
fn a_change_of_an_indexed_type_that_is_refused_leaves_the_index_as_it_was() {
    let server = Server::lycosa().started();
    let node = &server.uri();
    succeed(&words(node, "create-space sessions id:unsigned until:unsigned --expire-by until"));
    let indexes = server.client().tuples(288);
    fail(&words(node, "alter-space sessions --change until:string"), 1, "cannot expire");
    assert_eq!(server.client().tuples(288), indexes);
    succeed(&words(node, "alter-space sessions --change until:datetime"));
    succeed(&words(node, r#"put sessions [1,"2001-01-01T00:00:00Z"]"#));
    wait_until("it to expire", || succeed(&["count", node, "sessions"]) == "0\n");
}

#[test]
fn a_select_without_a_key_takes_a_hash_index_too() {
    let server = Server::lycosa().started();
    server.client().eval("box.schema.space.create('s'):create_index('primary', {type = 'hash'})");
    succeed(&["put", &server.uri(), "s", "[1]"]);
    assert_eq!(succeed(&["select", &server.uri(), "s"]), "[1]\n");
}

#[test]
fn at_a_terminal_a_truncation_takes_the_spaces_name() {
    let server = Server::lycosa().with_space();
    server.client().fill([1]);
    for (answer, left) in [("y\n", 1), ("s512\n", 0)] {
        let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&ours).and_then(|()| unlockpt(&ours)).unwrap();
        let its = File::open(ptsname(&ours, []).unwrap().to_str().unwrap()).unwrap();
        let mut ours = File::from(ours);
        ours.write_all(answer.as_bytes()).unwrap();
        let command = ["truncate", &server.uri(), "s512"];
        let output = lycosa_command().args(command).stdin(its).output().unwrap();
        assert_has(String::from_utf8_lossy(&output.stderr), &server.address);
        assert_eq!((output.status.code(), server.tuples().len()), (Some(left), left as usize));
    }
}

#[test]
fn the_help_has_its_commands_in_groups_and_bash_completes_them() {
    let help = succeed(&["--help"]);
    let spaces = help.split("\n\n").find(|group| group.starts_with("Spaces:")).unwrap();
    assert!(spaces.contains("\n  drop-space ") && !spaces.contains("\n  import "), "{help}");
    let script = succeed(&["completions", "bash"])
        + r#"COMP_WORDS=(lycosa drop-s) COMP_CWORD=1; _lycosa lycosa drop-s lycosa; echo "${COMPREPLY[@]}"
        COMP_WORDS=(lycosa import --format c) COMP_CWORD=3; _lycosa lycosa c --format; echo "${COMPREPLY[@]}"
        COMP_WORDS=(lycosa count --iterator G) COMP_CWORD=3; _lycosa lycosa G --iterator; echo "${COMPREPLY[@]}""#;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("script"), script).unwrap();
    let output = std::process::Command::new("bash").arg(folder.path().join("script")).output();
    assert_eq!(output.unwrap().stdout, b"drop-space\ncsv\nGE GT\n");
}
