//! Importing the files that people have, and exporting what reads back.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use crate::operations::{fail, lycosa_with, succeed};
use crate::support::server::{Program, lycosa_command};
use crate::support::*;

const ID: &str = "00000000-0000-4000-8000-0000000000a1";

/// A node with the space `orders`.
struct Shop {
    server: Server,
    node: String,
}

impl Shop {
    fn on(program: Program, fields: &str) -> Self {
        let server = Server::new(program).started();
        let shop = Self { node: server.uri(), server };
        succeed(
            &[vec!["create-space", &shop.node, "orders"], fields.split(' ').collect()].concat(),
        );
        shop
    }

    fn with(fields: &str) -> Self {
        Self::on(Program::Lycosa, fields)
    }

    /// It empties the space first. Gives the exit status and what is printed.
    fn import(&self, name: &str, content: impl AsRef<[u8]>, flags: &[&str]) -> (i32, String) {
        succeed(&["truncate", &self.node, "orders", "--yes"]);
        let path = self.server.data_dir().with_file_name(name);
        fs::write(&path, content).unwrap();
        let command = ["import", &self.node, path.to_str().unwrap(), "--space", "orders"];
        lycosa_with(&[&command, flags].concat(), "")
    }

    fn tuples(&self) -> String {
        succeed(&["select", &self.node, "orders"])
    }

    #[track_caller]
    fn rows_of(&self, name: &str, content: impl AsRef<[u8]>, flags: &[&str]) -> String {
        let (status, said) = self.import(name, content, flags);
        assert_eq!(status, 0, "{said}");
        self.tuples()
    }
}

#[test]
fn every_way_of_saving_a_file_gives_the_same_rows() {
    let shop = Shop::with(
        "order_id:unsigned buyer:string total:decimal at:datetime paid:boolean by:uuid?",
    );
    let expected = format!(
        r#"[1, "Zoë, Ann", {{"$dec": "1234.50"}}, {{"$datetime": "2026-03-13T14:30:00Z"}}, true, {{"$uuid": "{ID}"}}]
[2000, "007", {{"$dec": "-1.125"}}, {{"$datetime": "2026-02-01T00:00:00Z"}}, false, null]
"#
    );
    let clean = "order_id,buyer,total,at,paid,by\n\
        1,\"Zoë, Ann\",1234.50,2026-03-13T14:30:00Z,true,ID\n2000,007,-1.125,2026-02-01,false,\n";
    let german = "\u{feff}Orders by buyer;;;;;;\r\n;;;;;;\r\nBuyer;Order ID;TOTAL;At;Paid;By;\r\n\
        Zoë, Ann;1;1.234,50 €;13.03.2026 14:30;TRUE;ID;\r\n;;;;;;\r\n\r\n007;2.000;-1,125 €;01.02.2026;FALSE\r\n";
    let american = "order_id\tbuyer\ttotal\tat\tpaid\tby\n\
        1\tZoë, Ann\t$1,234.50\t3/13/2026 2:30 PM\tyes\t{ID}\n2,000\t007\t($1.125)\t2/1/2026\tno\tNULL";
    let typed = "order_id, buyer, total, at, paid, by\r\
        1, \"Zoë, Ann\", 1 234.50, 13 Mar 2026 14:30, 1, ID\r2000.0, 007, -1.125, \"Feb 1, 2026\", 0, \r";
    let objects = [
        r#"{"Buyer": "Zoë, Ann", "orderId": 1, "total": 1234.50, "at": "2026-03-13T14:30:00Z", "paid": true, "by": "ID"}"#,
        r#"{"order_id": "2000", "buyer": "007", "total": "-1.125", "at": 1769904000, "paid": false, "by": null}"#,
    ];
    let tuples = r#"[1, "Zoë, Ann", 1234.50, "2026-03-13T14:30:00Z", true, "ID"]
        [2000, "007", {"$dec": "-1.125"}, {"$ext": [4, "80977e6900000000"]}, false, null]"#;
    let fill = |text: &str| text.replace("Order ID", "Order Id").replace("ID", ID);
    for (name, content) in [
        ("clean.csv", clean.into()),
        ("german.CSV", german.into()),
        ("american.tsv", american.into()),
        ("typed.csv", typed.into()),
        ("joined.csv", clean.replace("2000,", "order_id,buyer,total,at,paid,by\n2000,")),
        (
            "marked.csv",
            clean.replace("2000,", "\u{feff}\"order_id\",buyer,total,at,paid,by\n2000,"),
        ),
        (
            "wrapped.json",
            format!(r#"{{"orders": [{}], "links": [], "count": 2}}"#, objects.join(",")),
        ),
        ("wider.csv", clean.replace('\n', ",more\n")),
        (
            "dates.jsonl",
            [objects[1], objects[0]]
                .join("\n")
                .replace("1769904000", "\"1/2/2026\"")
                .replace("2026-03-13T", "13/3/2026 "),
        ),
        ("lines.jsonl", objects.join("\r\n\r\n")),
        ("array.json", format!("[{}]", objects.join(","))),
        ("pretty.json", format!("[\n{}\n]\n", objects.join(",\n").replace(", \"", ",\n  \""))),
        ("tuples", tuples.into()),
    ] {
        assert_eq!(shop.rows_of(name, fill(&content), &[]), expected, "{name}");
    }
    for (format, text) in [("tsv", american), ("jsonl", &objects.join("\n"))] {
        let text = format!("\u{feff}{}", fill(text));
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(shop.rows_of("unicode.txt", utf16, &["--format", format]), expected);
    }
    let latin = Vec::from_iter(fill(clean).chars().map(|it| it as u8));
    assert_has(
        shop.import("a.csv", &latin, &[]).1,
        "line 2, with 0 tuples imported: it is not text",
    );
    assert_eq!(shop.rows_of("a.csv", &latin, &["--encoding", "windows-1252"]), expected);
}

#[test]
fn what_is_ambiguous_or_broken_is_named_with_its_remedy_and_nothing_is_written() {
    let shop = Shop::with("id:unsigned total:decimal? at:datetime? note:string?");
    for (content, line, value, remedy) in [
        ("id,at\n1,2026-01-01\n2,01/02/2026", 3, "\"01/02/2026\" in \"at\"", "--date-order"),
        ("id,at\n1,13/02/2026\n2,02/13/2026\n3,1/2/2026", 4, "\"1/2/2026\"", "--date-order"),
        ("id,at\n1,01/02/26", 2, "\"01/02/26\"", "four digits"),
        ("id,at\n1,02/13/2026\n2,01.02.2026", 3, "\"01.02.2026\"", "--date-order"),
        ("id,note\n1.000,a", 2, "1.000 or 1000", "--decimal-mark"),
        ("id,at\n1,46082", 2, "\"46082\"", "2026-03-01"),
        ("id;total\r\n1;2\r\n\r\n2;1.234", 4, "\"1.234\" in \"total\"", "--decimal-mark"),
        ("id,total\n1,\"1,234\"", 2, "1234 or 1.234", "--decimal-mark"),
        ("id,total\n1,$2\n2,€3", 3, "\"€3\"", "convert it"),
        ("id,total\n1,2\n2,5%", 3, "\"5%\"", "without a unit"),
        ("id\n1\n1.5", 3, "\"1.5\"", "not a whole number"),
        ("id\n1.23457E+11", 2, "\"1.23457E+11\"", "all its digits"),
        ("id\n-1", 2, "\"-1\"", "out of the range"),
        ("id,total\n1,2,5", 2, "3 cells", "put quotes"),
        ("id,note\n1,\"a\nb\"\n2,\"c\n3,d\n", 4, "a quote", "close it"),
        ("id,note\n1,\"a\n2,\"b\"\n", 2, "a quote", "close it"),
        ("id,nots\n1,a", 1, "\"nots\"", "--ignore-unknown"),
        (",id\n0,1", 2, "column 1", "--ignore-unknown"),
        ("id,ID\n1,1", 1, "\"id\" is given twice", "remove one"),
        ("note\na", 1, "\"id\" needs a value", "add it"),
        ("1,2\n3,4", 1, "no header", "id, total, at, note"),
        ("[{\"id\": 1},\n{\"id\": 2, \"at\": \"1/2/2026\"}]", 2, "\"1/2/2026\"", "--date-order"),
        ("[{\"id\": 1},\n{\"id\": 2},\n]", 3, "not JSON", "correct it"),
    ] {
        let name = if content.starts_with('[') { "a.json" } else { "a.csv" };
        let (status, said) = shop.import(name, content, &[]);
        for part in [&format!("line {line}, with 0 tuples imported"), value, remedy] {
            assert_has(&said, part);
        }
        assert_eq!((status, shop.tuples()), (1, String::new()));
    }

    let table = "id;total;at;other\n1;1.234;01/02/2026 12:00;x";
    let read = |flags: &str| shop.rows_of("a.csv", table, &Vec::from_iter(flags.split(' ')));
    assert_eq!(
        read("--ignore-unknown --decimal-mark comma --date-order dmy --timezone -05:00"),
        "[1, {\"$dec\": \"1234\"}, {\"$datetime\": \"2026-02-01T12:00:00-05:00\"}]\n"
    );
    assert_eq!(
        read("--ignore-unknown --decimal-mark point --date-order mdy"),
        "[1, {\"$dec\": \"1.234\"}, {\"$datetime\": \"2026-01-02T12:00:00Z\"}]\n"
    );
    assert_has(shop.import("a.csv", "id,at\n1,2026-03-01 9:00", &[]).1, "were taken for UTC");
    assert_has(
        shop.import("a.csv", "id,total,at,note,tip\n1,,,,2", &[]).1,
        "no such field: \"tip\"",
    );
    assert_has(shop.import("a.txt", "id,at\n", &[]).1, "--format csv");
    assert_has(shop.import("a.csv", "id\n1\n1", &[]).1, "give --replace");

    let short = "id,at\n1,01/02/68\n2,3-Mar-69";
    assert_has(shop.import("a.csv", short, &["--date-order", "mdy"]).1, "taken for 1969 to 2068");
    assert_eq!(
        succeed(&["select", &shop.node, "orders", "--format", "csv"]),
        "id,total,at,note\n1,,2068-01-02T00:00:00Z,\n2,,1969-03-03T00:00:00Z,\n"
    );
}

#[test]
fn an_object_is_not_taken_for_an_export_or_for_a_row_of_nulls() {
    let shop = Shop::with("id:unsigned tuple:array? --auto-increment");
    let row = r#"{"id": 1, "tuple": [2], "more": 3}"#;
    assert_eq!(shop.rows_of("a.jsonl", row, &[]), "[1, [2]]\n");
    let (status, said) = shop.import("a.jsonl", r#"{"other": 1}"#, &["--ignore-unknown"]);
    assert_has(said, "it has none of the fields");
    assert_eq!((status, shop.tuples()), (1, String::new()));
}

#[test]
fn a_line_is_written_while_its_pipe_stays_open() {
    let shop = Shop::with("id:unsigned");
    let mut command = lycosa_command();
    command.args(["import", &shop.node, "--space", "orders"]).stdout(Stdio::null());
    let mut import = command.stdin(Stdio::piped()).spawn().unwrap();
    for (line, tuples) in [("[1]\n", "[1]\n"), ("{\"id\": 2}\n", "[1]\n[2]\n")] {
        import.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
        wait_until("the line to be written", || shop.tuples() == tuples);
    }
    assert!(import.wait().unwrap().success());
}

#[test]
fn a_tuple_and_a_key_on_the_command_line_take_plain_values() {
    let shop = Shop::with("by:uuid at:datetime total:decimal --key by,at");
    let (node, at) = (&shop.node, "2026-03-01T14:30:00Z");
    succeed(&["create-index", node, "orders", "at"]);
    let tuple =
        format!(r#"[{{"$uuid": "{ID}"}}, {{"$datetime": "{at}"}}, {{"$dec": "19.90"}}]"#) + "\n";
    for given in [
        format!(r#"["{ID}", "{at}", 19.90]"#),
        format!(r#"{{"total": "19.90", "At": "{at}", "by": "{ID}"}}"#),
    ] {
        assert_eq!(succeed(&["put", node, "orders", &given]), tuple);
        assert_eq!(succeed(&["get", node, "orders", ID]), tuple);
        for (day, count) in [("2026-03-01", "1\nnote: "), ("2026-03-02", "0\nnote: ")] {
            let command = ["count", node, "orders", day, "--index", "at", "--iterator", "GE"];
            assert!(succeed(&command).starts_with(count));
        }
        assert_eq!(succeed(&["delete", node, "orders", &format!(r#"["{ID}", "{at}"]"#)]), tuple);
    }
    fail(&["put", node, "orders", &format!(r#"["{ID}", "1/2/2026", 1]"#)], 1, "is ambiguous");
    fail(&["put", node, "orders", "[1"], 1, "the tuple is not JSON");
}

#[test]
fn objects_and_csv_read_back_to_the_same_rows_and_start_no_formula() {
    let shop = Shop::with(
        "id:integer name:string note:string? price:decimal? size:number? at:datetime? tags:array? bytes:varbinary? =other:any?",
    );
    let tuples = r#"[-1, "=1+1", "", {"$dec": "-1.234"}, {"$dec": "1.50"}, {"$datetime": "2026-03-01T05:59:00.000000001+03:00[tzindex=947]"}, ["a;=b"], {"$bin": "00ff"}, "17"]
[2, "", "'@x", {"$dec": "1E+3"}, 1.125, {"$ext": [4, "0000000000010000"]}, [], {"$bin": ""}, {"$map": [[1, ";=2"]]}]
[3, " a,\"b\"\r\n;-c ", "NULL", null, -1e300, null, null, null, "-x", null, 2.0]
[4, {"$raw": "a1ff"}, "{\"$raw\": \"a161\"}", null, {"$f64": "-inf"}, null, null, null, null]
"#;
    assert_eq!(shop.rows_of("a.jsonl", tuples, &[]), tuples);
    let directory = shop.server.data_dir().display().to_string();
    for (format, name) in [("objects", "a.jsonl"), ("csv", "a.csv")] {
        let text = succeed(&["export", &shop.node, "--format", format]);
        assert_eq!(succeed(&["export", &directory, "--format", format]), text);
        assert_eq!(succeed(&["select", &shop.node, "orders", "--format", format]), text);
        assert_eq!(shop.rows_of(name, &text, &[]), tuples, "{text}");
    }
    let first = |format| succeed(&["select", &shop.node, "orders", "-1", "--format", format]);
    assert_has(first("objects"), r#""price": "-1.234", "size": {"$dec": "1.50"}, "at": "2026-03-"#);
    assert_has(first("csv"), "bytes,'=other\n-1,'=1+1,',-1.234,");
    let table = succeed(&["export", &shop.node, "--format", "csv"]);
    for cell in table.split([',', ';', '\n']).map(|cell| cell.trim_start_matches([' ', '"'])) {
        assert!(!cell.starts_with(['=', '+', '-', '@']) || cell.parse::<f64>().is_ok(), "{table}");
    }

    succeed(&["create-space", &shop.node, "more", "id:unsigned"]);
    fail(&["export", &shop.node, "--format", "csv"], 1, "choose it with --space");
}

#[test]
fn rows_that_look_like_a_header_a_gap_or_an_export_come_back_too() {
    let shop = Shop::with("name:string hex:string");
    let tuples = "[\"\", \" \"]\n[\"name\", \"hex\"]\n[\"red\", \"9101\"]\n";
    shop.rows_of("a.jsonl", tuples, &[]);
    for (flag, name) in [("--format=csv", "a.csv"), ("--format=objects", "a"), ("--raw", "a")] {
        assert_eq!(shop.rows_of(name, succeed(&["export", &shop.node, flag]), &[]), tuples);
    }
}

#[test]
fn an_export_from_an_address_has_local_spaces_and_needs_only_the_right_to_read_a_named_one() {
    let server = Server::lycosa().with_space();
    let (node, mut client) = (&server.uri(), server.client());
    client.create_space(600, json!({"group_id": 1}));
    client.insert(600, json!([7])).unwrap();
    client.fill([1]);
    let whole = succeed(&["export", node]);
    assert_eq!(whole, succeed(&["export", server.data_dir().to_str().unwrap()]));
    assert_eq!(whole.lines().count(), 2);

    lycosa_with(&["create-user", node, "reader"], "word\n");
    succeed(&["grant", node, "reader", "--read", "s512"]);
    let reader = &format!("reader:word@{}", server.address);
    fail(&["export", reader], 1, "name the spaces with --space");
    fail(&["export", reader, "--space", "s600"], 1, "or grant rights on it");
    fail(&["export", &server.address, "--space", "s512"], 1, "give user:password@");
    let empty = tempfile::tempdir().unwrap();
    let empty = empty.path().to_str().unwrap();
    fail(&["export", empty], 1, "has no snapshot; name a backup");
    fail(&["backup", reader, "--out", empty], 1, "the role 'replication'");
    assert_eq!(
        succeed(&["export", reader, "--space", "s512", "--format", "csv"]),
        "[1],[2]\n1,row 1\n"
    );
}

#[test]
#[ignore = "needs Tarantool"]
fn a_table_goes_into_tarantool_2_and_comes_out_again() {
    let fields = "id:unsigned total:decimal weight:double by:uuid?";
    let shop = Shop::on(Program::Tarantool("tarantool".into()), fields);
    let tuples = shop.rows_of("a.csv", format!("ID;By;Total;Weight\n1;{ID};2,50;3\n"), &[]);
    assert_eq!(tuples, format!("[1, {{\"$dec\": \"2.50\"}}, 3.0, {{\"$uuid\": \"{ID}\"}}]\n"));
    for (format, name) in [("csv", "a.csv"), ("objects", "a"), ("tuples", "a")] {
        let text = succeed(&["export", &shop.node, "--format", format]);
        assert_eq!(shop.rows_of(name, text, &[]), tuples);
    }
}
