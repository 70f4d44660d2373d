//! Seeded random calls, answered by the Lua router of a checkout of crud and by lycosa's.

use super::*;
use crate::support::client::CALL;
use crate::support::crud::CrudCluster;
use crate::support::server::Program;

const SCHEMA: &str = "
    local format = {{name = 'id', type = 'unsigned'}, {name = 'bucket_id', type = 'unsigned'}, {name = 'name', type = 'string'},
        {name = 'age', type = 'number', is_nullable = true}, {name = 'note', type = 'string', is_nullable = true}}
    local keys = box.schema.space.create('_ddl_sharding_key', {format = {{'space_name', 'string'}, {'sharding_key', 'array'}}})
    keys:create_index('space_name')
    keys:insert{'pairs', {'name'}}
    for name, key in pairs({plain = {'id'}, pairs = {'id', 'name'}}) do
        local space = box.schema.space.create(name, {format = format})
        space:create_index('primary', {parts = key})
        space:create_index('bucket_id', {parts = {'bucket_id'}, unique = false})
        space:create_index('age', {parts = {{'age', is_nullable = true}}, unique = false})
        space:create_index('both', {parts = {'name', {'age', is_nullable = true}}, unique = false})
    end";
const CALLS: usize = 4000;

struct Calls {
    random: fastrand::Rng,
    /// A row of the last select that had any, and that call's space and conditions.
    last: Option<[Json; 3]>,
}

impl Calls {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn name(&mut self) -> Json {
        self.pick(&["a", "b", "c", "d"]).into()
    }

    fn age(&mut self) -> Json {
        self.pick(&[json!(null), json!(1), json!(2), json!(2.5), json!(3), json!(-4)])
    }

    fn row(&mut self, is_object: bool) -> Json {
        let name = if self.random.u8(..30) == 0 { json!(5) } else { self.name() };
        let (id, age, note) = (self.random.u64(..60), self.age(), self.name());
        match (is_object, self.random.u8(..30)) {
            (false, _) => json!([id, null, name, age, note]),
            (true, 0) => json!({"id": id}),
            (true, 1) => json!({"id": id, "name": name, "legs": 8}),
            (true, _) => json!({"id": id, "name": name, "age": age, "note": note}),
        }
    }

    fn operations(&mut self) -> Json {
        self.pick(&[
            json!([["=", "note", "z"]]),
            json!([["=", 4, 7]]),
            json!([["=", "age", 1], ["=", "note", "y"]]),
        ])
    }

    fn condition(&mut self) -> Json {
        let (operand, value) = match self.random.u8(..6) {
            0 => ("id", json!(self.random.u64(..60))),
            1 => ("primary", json!([self.random.u64(..60)])),
            2 => ("age", self.age()),
            3 => ("both", json!([self.name(), self.age()])),
            4 => ("name", self.name()),
            _ => ("note", self.name()),
        };
        json!([self.pick(&["==", "=", "<", "<=", ">", ">="]), operand, value])
    }

    fn next(&mut self) -> (String, Json) {
        let (space, mut options) = (
            self.pick(&["plain", "pairs", "plain", "pairs", "plain", "pairs", "nothing"]),
            json!({"timeout": 60}),
        );
        let key = if space == "pairs" {
            json!([self.random.u64(..60), self.name()])
        } else {
            json!(self.random.u64(..60))
        };
        let (verb, is_object) = (self.pick(&["insert", "replace", "upsert"]), self.random.bool());
        let form = if is_object { "_object" } else { "" };
        let conditions =
            Json::from_iter((0..self.random.u8(..4)).map(|_| self.condition()).collect::<Vec<_>>());
        let kind = self.random.u8(..20);
        if kind < 17 && self.random.u8(..4) == 0 {
            options["fields"] = self.pick(&[json!(["note", "id"]), json!(["name"])]);
        }
        if kind < 8 && self.random.u8(..8) == 0 {
            options["noreturn"] = true.into();
        }
        match (kind, self.last.clone()) {
            (0..3, _) if verb == "upsert" => (
                format!("upsert{form}"),
                json!([space, self.row(is_object), self.operations(), options]),
            ),
            (0..3, _) => (format!("{verb}{form}"), json!([space, self.row(is_object), options])),
            (3..6, _) => {
                let (count, mut rows) = (self.random.u8(..6), Vec::new());
                for _ in 0..count {
                    let row = self.row(is_object);
                    rows.push(if verb == "upsert" { json!([row, self.operations()]) } else { row });
                }
                (options["stop_on_error"], options["rollback_on_error"]) =
                    (self.random.bool().into(), self.random.bool().into());
                // With `noreturn`, crud does not say which rows it has rolled back.
                if options["noreturn"] == true {
                    options["rollback_on_error"] = false.into();
                }
                (format!("{verb}{form}_many"), json!([space, rows, options]))
            }
            (6, _) => ("update".into(), json!([space, key, self.operations(), options])),
            (7, _) => ("delete".into(), json!([space, key, options])),
            (8, _) => ("get".into(), json!([space, key, options])),
            (9, _) => (
                self.pick(&["min", "max"]).into(),
                json!([space, self.pick(&["primary", "age", "both", "x"]), options]),
            ),
            (10..13, Some([row, space, conditions])) => {
                // Backwards from a strict condition, crud passes over the rows that have the key of `after`.
                let is_strict =
                    conditions.as_array().unwrap().iter().any(|it| it[0] == "<" || it[0] == ">");
                let first = if is_strict { 4 } else { self.pick(&[4, -4]) };
                (
                    "select".into(),
                    json!([space, conditions, {"timeout": 60, "after": row, "first": first}]),
                )
            }
            (10..17, _) => {
                (options["first"], options["batch_size"]) =
                    (self.pick(&[0, 5, 100]).into(), self.pick(&[2, 100]).into());
                ("select".into(), json!([space, conditions, options]))
            }
            (17 | 18, _) => {
                ("count".into(), json!([space, conditions, {"timeout": 60, "fullscan": true}]))
            }
            // crud's error for a missing space names whichever replica set has answered first.
            _ if space != "nothing" && self.random.u8(..20) == 0 => {
                ("truncate".into(), json!([space, options]))
            }
            _ => ("len".into(), json!([space, options])),
        }
    }
}

/// Leaves out where an error was made, and the order among the replica sets of a batch.
fn essence(function: &str, mut results: Json) -> Json {
    let brief = |error: &Json| {
        let text = error["err"]
            .as_str()
            .map(|text| text.split("\nstack traceback").next().unwrap_or_default());
        json!([error["class_name"], text, error["operation_data"]])
    };
    let sorted = |items: Vec<Json>| {
        Json::from_iter(itertools::Itertools::sorted_by_key(items.into_iter(), Json::to_string))
    };
    let problem = match &results[1] {
        Json::Array(errors) => sorted(errors.iter().map(brief).collect()),
        Json::Null => Json::Null,
        error => brief(error),
    };
    if let (true, Json::Array(rows)) = (function.ends_with("_many"), &results[0]["rows"]) {
        results[0]["rows"] = sorted(rows.clone());
    }
    json!([results[0], problem])
}

#[test]
#[ignore = "needs TARANTOOL_BIN, and checkouts in VSHARD_DIR, CRUD_DIR and ERRORS_DIR"]
fn random_calls_get_the_same_answers_from_both_routers() {
    let tarantool = Program::Tarantool(std::env::var_os("TARANTOOL_BIN").expect("TARANTOOL_BIN"));
    let clusters = [tarantool, Program::Lycosa]
        .map(|program| CrudCluster::start(&program, SCHEMA, |it| it.set("wal_mode", "write")));
    let mut clients = clusters.each_ref().map(|cluster| cluster.router.client());
    let (mut calls, mut differences) =
        (Calls { random: fastrand::Rng::with_seed(1), last: None }, Vec::new());
    for _ in 0..CALLS {
        let (function, arguments) = calls.next();
        let [theirs, ours] = clients.each_mut().map(|client| {
            let results =
                client.request(CALL, json!({"34": format!("crud.{function}"), "33": arguments}));
            results.map(|results| essence(&function, results))
        });
        if theirs != ours {
            let [theirs, ours] = [&theirs, &ours]
                .map(|it| it.clone().map_or_else(|error| error.1, |it| it.to_string()));
            differences.push(format!("{function}{arguments}\n crud:   {theirs}\n lycosa: {ours}"));
        }
        let rows = ours.ok().and_then(|it| it[0]["rows"].as_array().cloned()).unwrap_or_default();
        if function == "select" && arguments[2]["fields"].is_null() && !rows.is_empty() {
            calls.last = Some([calls.pick(&rows), arguments[0].clone(), arguments[1].clone()]);
        }
    }
    let stored = |it: &CrudCluster| {
        [A1, B1].map(|at| {
            it.cluster
                .node(at)
                .client()
                .eval("return {box.space.plain:len(), box.space.pairs:len()}")
        })
    };
    assert_eq!(stored(&clusters[0]), stored(&clusters[1]));
    assert!(differences.is_empty(), "{} differ:\n{}", differences.len(), differences.join("\n"));
}
