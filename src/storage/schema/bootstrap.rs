//! The tuples with which a new replica set starts.
//!
//! They are a schema that Tarantool 2.6 and 3.3 can both open, join and change, which neither's
//! own is: the system spaces of 2.6, under the version label from which 3.3 allows DDL.

use super::{Privileges, system};
use crate::proto::auth::{self, PasswordHash};
use crate::proto::msgpack::Encode;
use crate::proto::{InstanceUuid, ReplicasetUuid, SpaceId, UserId};

const VERSION: [u8; 3] = [2, 11, 5];
const LAST_SYSTEM_ID: u32 = 511;
const OWNER: u32 = UserId::ADMIN.0;
const PUBLIC: UserId = UserId::PUBLIC;
const REPLICATION: UserId = UserId(3);
const SUPER: UserId = UserId(31);

struct Table {
    id: u32,
    name: &'static str,
    /// `name:type` for each field, with `?` after a nullable one.
    fields: &'static str,
    indexes: &'static [Key],
}

/// An index's id, name and field numbers.
#[derive(Clone, Copy)]
enum Key {
    Unique(u32, &'static str, &'static [usize]),
    Repeating(u32, &'static str, &'static [usize]),
}
use Key::{Repeating, Unique};

const BY_FIRST: Key = Unique(0, "primary", &[0]);
const BY_FIRST_TWO: Key = Unique(0, "primary", &[0, 1]);
const BY_ID_OWNER_NAME: &[Key] = &[BY_FIRST, Repeating(1, "owner", &[1]), Unique(2, "name", &[2])];

const DEFERRED_DELETE: u32 = 257;
const SESSION_SETTINGS: u32 = 380;

#[rustfmt::skip]
const TABLES: &[Table] = &[
    Table { id: DEFERRED_DELETE, name: "_vinyl_deferred_delete", indexes: &[],
        fields: "space_id:unsigned lsn:unsigned tuple:array" },
    Table { id: 272, name: "_schema", indexes: &[BY_FIRST],
        fields: "key:string value:any?" },
    Table { id: 276, name: "_collation", indexes: &[BY_FIRST, Unique(1, "name", &[1])],
        fields: "id:unsigned name:string owner:unsigned type:string locale:string opts:map" },
    Table { id: 280, name: "_space", indexes: BY_ID_OWNER_NAME,
        fields: "id:unsigned owner:unsigned name:string engine:string field_count:unsigned flags:map format:array" },
    Table { id: 284, name: "_sequence", indexes: BY_ID_OWNER_NAME,
        fields: "id:unsigned owner:unsigned name:string step:integer min:integer max:integer start:integer \
                 cache:integer cycle:boolean" },
    Table { id: 285, name: "_sequence_data", indexes: &[BY_FIRST],
        fields: "id:unsigned value:integer" },
    Table { id: 288, name: "_index", indexes: &[BY_FIRST_TWO, Unique(2, "name", &[0, 2])],
        fields: "id:unsigned iid:unsigned name:string type:string opts:map parts:array" },
    Table { id: 296, name: "_func", indexes: BY_ID_OWNER_NAME,
        fields: "id:unsigned owner:unsigned name:string setuid:unsigned language:string body:string \
                 routine_type:string param_list:array returns:string aggregate:string sql_data_access:string \
                 is_deterministic:boolean is_sandboxed:boolean is_null_call:boolean exports:array opts:map \
                 comment:string created:string last_altered:string" },
    Table { id: 304, name: "_user", indexes: BY_ID_OWNER_NAME,
        fields: "id:unsigned owner:unsigned name:string type:string auth:map" },
    Table { id: 312, name: "_priv",
        indexes: &[Unique(0, "primary", &[1, 2, 3]), Repeating(1, "owner", &[0]), Repeating(2, "object", &[2, 3])],
        fields: "grantor:unsigned grantee:unsigned object_type:string object_id:scalar privilege:unsigned" },
    Table { id: 320, name: "_cluster", indexes: &[BY_FIRST, Unique(1, "uuid", &[1])],
        fields: "id:unsigned uuid:string" },
    Table { id: 328, name: "_trigger", indexes: &[BY_FIRST, Repeating(1, "space_id", &[1])],
        fields: "name:string space_id:unsigned opts:map" },
    Table { id: 330, name: "_truncate", indexes: &[BY_FIRST],
        fields: "id:unsigned count:unsigned" },
    Table { id: 340, name: "_space_sequence", indexes: &[BY_FIRST, Repeating(1, "sequence", &[1])],
        fields: "id:unsigned sequence_id:unsigned is_generated:boolean field:unsigned path:string" },
    Table { id: 356, name: "_fk_constraint", indexes: &[BY_FIRST_TWO, Repeating(1, "child_id", &[1])],
        fields: "name:string child_id:unsigned parent_id:unsigned is_deferred:boolean match:string \
                 on_delete:string on_update:string child_cols:array parent_cols:array" },
    Table { id: 364, name: "_ck_constraint", indexes: &[BY_FIRST_TWO],
        fields: "space_id:unsigned name:string is_deferred:boolean language:str code:str is_enabled:boolean" },
    Table { id: 372, name: "_func_index", indexes: &[BY_FIRST_TWO, Repeating(1, "fid", &[2])],
        fields: "space_id:unsigned index_id:unsigned func_id:unsigned" },
    Table { id: SESSION_SETTINGS, name: "_session_settings", indexes: &[BY_FIRST],
        fields: "name:string value:any" },
];

/// The languages that have three collations each, in the order of Tarantool's ids. Where the locale
/// differs from the name, it follows a colon.
const LANGUAGES: &str = "af am ar as az be bn bs bs_Cyrl ca cs cy da de__phonebook:de_DE_u_co_phonebk \
    de_AT_phonebook:de_AT_u_co_phonebk dsb ee eo es es__traditional:es_u_co_trad et fa fi \
    fi__phonebook:fi_u_co_phonebk fil fo fr_CA gu ha haw he hi hr hu hy ig is ja kk kl kn ko kok ky lkt \
    ln lt lv mk ml mr mt nb nn nso om or pa pl ro sa se si si__dictionary:si_u_co_dict sk sl sq sr \
    sr_Latn sv sv__reformed:sv_u_co_reformed ta te th tn to tr ug_Cyrl:ug uk ur vi vo wae wo yo zh \
    zh__big5han:zh_u_co_big5han zh__gb2312han:zh_u_co_gb2312 zh__pinyin:zh_u_co_pinyin \
    zh__stroke:zh_u_co_stroke zh__zhuyin:zh_u_co_zhuyin";

/// Encoded tuples, each with its space.
#[derive(Default)]
pub struct Tuples(pub Vec<(SpaceId, Vec<u8>)>);

impl Tuples {
    /// Without a password, `admin` can come in through the control socket only.
    pub fn new(
        replicaset: ReplicasetUuid,
        founder: InstanceUuid,
        admin_password: Option<&str>,
    ) -> Self {
        let mut tuples = Self::default();
        tuples.add(system::SCHEMA, 2).str("cluster").str(replicaset.to_string());
        tuples.add(system::SCHEMA, 2).str("max_id").uint(LAST_SYSTEM_ID);
        tuples
            .add(system::SCHEMA, 4)
            .str("version")
            .uint(VERSION[0])
            .uint(VERSION[1])
            .uint(VERSION[2]);
        tuples.add(system::CLUSTER, 2).uint(1u8).str(founder.to_string());
        tuples.add_collations();
        tuples.add_users(admin_password);
        for table in TABLES {
            let engine = match table.id {
                DEFERRED_DELETE => "blackhole",
                SESSION_SETTINGS => "service",
                _ => "memtx",
            };
            tuples.add_space(table, table.id, table.name, engine);
            let view = system::VIEWS.into_iter().find(|(_, source)| source.0 == table.id);
            // Tarantool 2.6 could not open the view of `_space_sequence`.
            if let Some((SpaceId(view), _)) =
                view.filter(|(_, source)| *source != system::SPACE_SEQUENCE)
            {
                tuples.add_space(table, view, &table.name.replacen('_', "_v", 1), "sysview");
                tuples.grant(PUBLIC, "space", view, Privileges::READ);
            }
        }
        tuples
    }

    fn add(&mut self, space: SpaceId, field_count: usize) -> &mut Vec<u8> {
        let at = self.0.len();
        self.0.push((space, Vec::new()));
        self.0[at].1.array(field_count)
    }

    fn add_space(&mut self, table: &Table, id: u32, name: &str, engine: &str) {
        let fields: Vec<_> =
            table.fields.split_whitespace().filter_map(|field| field.split_once(':')).collect();
        let tuple = self.add(system::SPACE, 7).uint(id).uint(OWNER).str(name).str(engine);
        match id {
            DEFERRED_DELETE => tuple.uint(0u8).map(1).str("group_id").uint(1u8),
            SESSION_SETTINGS => tuple.uint(2u8).map(1).str("temporary").bool(true),
            _ => tuple.uint(0u8).map(0),
        };
        tuple.array(fields.len());
        for (name, kind) in &fields {
            match kind.strip_suffix('?') {
                Some(kind) => tuple
                    .map(3)
                    .str("name")
                    .str(name)
                    .str("type")
                    .str(kind)
                    .str("is_nullable")
                    .bool(true),
                None => tuple.map(2).str("name").str(name).str("type").str(kind),
            };
        }
        let kind = if id == system::SEQUENCE_DATA.0 { "hash" } else { "tree" };
        for key in table.indexes {
            let (Unique(index, name, parts) | Repeating(index, name, parts)) = *key;
            let tuple = self.add(system::INDEX, 6).uint(id).uint(index).str(name).str(kind);
            tuple.map(1).str("unique").bool(matches!(key, Unique(..))).array(parts.len());
            parts
                .iter()
                .for_each(|part| _ = tuple.array(2).uint(*part as u64).str(fields[*part].1));
        }
    }

    fn add_collations(&mut self) {
        let collations = [
            ("none", None),
            ("unicode", Some("tertiary")),
            ("unicode_ci", Some("primary")),
            ("binary", None),
        ];
        let mut collations = Vec::from(collations.map(|(name, it)| (name.to_owned(), "", it)));
        for language in LANGUAGES.split_whitespace() {
            let (name, locale) = language.split_once(':').unwrap_or((language, language));
            for (level, strength) in (1..).zip(["primary", "secondary", "tertiary"]) {
                collations.push((format!("unicode_{name}_s{level}"), locale, Some(strength)));
            }
        }
        for (id, (name, locale, strength)) in (0u32..).zip(collations) {
            let tuple = self.add(system::COLLATION, 6).uint(id).str(name).uint(OWNER);
            match strength {
                Some(strength) => tuple.str("ICU").str(locale).map(1).str("strength").str(strength),
                None => tuple.str("BINARY").str("").map(0),
            };
        }
    }

    fn add_users(&mut self, admin_password: Option<&str>) {
        for (id, name, kind, password) in [
            (UserId::GUEST, "guest", "user", Some("")),
            (UserId::ADMIN, "admin", "user", admin_password),
            (PUBLIC, "public", "role", None),
            (REPLICATION, "replication", "role", None),
            (SUPER, "super", "role", None),
        ] {
            let tuple = self.add(system::USER, 5).uint(id.0).uint(OWNER).str(name).str(kind);
            match password {
                Some(password) => {
                    tuple.map(1).str(auth::METHOD).str(PasswordHash::of(password).to_base64())
                }
                None => tuple.map(0),
            };
        }
        self.grant(UserId::GUEST, "role", PUBLIC.0, Privileges::EXECUTE);
        self.grant(UserId::GUEST, "universe", 0, Privileges::SESSION | Privileges::USAGE);
        self.grant(UserId::ADMIN, "universe", 0, Privileges::ALL_BITS);
        self.grant(PUBLIC, "space", system::COLLATION.0, Privileges::WRITE);
        self.grant(PUBLIC, "space", system::TRUNCATE.0, Privileges::WRITE);
        self.grant(REPLICATION, "space", system::CLUSTER.0, Privileges::WRITE);
        self.grant(REPLICATION, "universe", 0, Privileges::READ);
        self.grant(SUPER, "universe", 0, Privileges::ALL_BITS);
    }

    fn grant(&mut self, grantee: UserId, kind: &str, object: u32, privileges: Privileges) {
        self.add(system::PRIV, 5)
            .uint(OWNER)
            .uint(grantee.0)
            .str(kind)
            .uint(object)
            .uint(privileges.0);
    }
}
