//! The tables of ICU 72, which Tarantool's builds agree with. Later ones take other strings for equal.
//!
//! `export.py` makes `icu72.msgpack`, whose licence is `ICU-LICENSE`.

use std::collections::HashMap;
use std::sync::LazyLock;

use icu_collator::provider::{
    CollationDiacriticsV1, CollationJamoV1, CollationMetadata, CollationMetadataV1,
    CollationReorderingV1, CollationRootV1, CollationSpecialPrimariesV1, CollationTailoringV1,
};
use icu_locale_core::Locale;
use icu_normalizer::provider::{Baked, NormalizerNfdDataV1, NormalizerNfdTablesV1};
use icu_provider::prelude::*;
use serde::Deserialize;
use serde_bytes::Bytes;

const ROOT: &str = "root_standard";
/// In a collation's metadata: accents are compared from the end, as in French.
const BACKWARD_ACCENTS: u32 = 1 << 7;

#[derive(Deserialize)]
struct File<'a> {
    /// For `LOCALE` or `LOCALE@KIND`, the name of its tables and whether it normalises text.
    #[serde(borrow)]
    locales: HashMap<&'a str, (&'a str, bool)>,
    tables: HashMap<&'a str, &'a Bytes>,
}

static FILE: LazyLock<File> = LazyLock::new(|| {
    rmp_serde::from_slice(include_bytes!("icu72.msgpack")).expect("the file is well formed")
});

/// Those of one locale.
pub struct Tables {
    name: &'static str,
    pub normalises: bool,
    /// This overrides the locale's own choice.
    pub has_backward_accents: Option<bool>,
}

impl Tables {
    /// Like ICU's C library, this takes the root order for a locale that it does not know.
    pub fn of(locale: &Locale) -> Self {
        let kind = locale
            .extensions
            .unicode
            .keywords
            .get(&icu_locale_core::extensions::unicode::key!("co"));
        let kind = kind.map(ToString::to_string);
        let kind = match kind.as_deref().unwrap_or_default() {
            "dict" => "dictionary",
            "gb2312" => "gb2312han",
            "phonebk" => "phonebook",
            "trad" => "traditional",
            other => other,
        };
        let full = locale.id.to_string().replace('-', "_").replace("_posix", "_POSIX");
        let mut parents = std::iter::successors(Some(&*full), |id| Some(id.rsplit_once('_')?.0));
        let known = parents.find(|id| FILE.locales.contains_key(id)).unwrap_or("root");
        let of_kind = FILE.locales.get(&*format!("{known}@{kind}"));
        let (name, normalises) = *of_kind.unwrap_or(&FILE.locales[known]);
        Self { name, normalises, has_backward_accents: None }
    }
}

fn table<T: Deserialize<'static>>(name: &str, part: &str) -> Result<T, DataError> {
    let bytes = FILE.tables.get(&*format!("{name}_{part}"));
    let table = bytes.and_then(|bytes| rmp_serde::from_slice(bytes).ok());
    table.ok_or(DataErrorKind::IdentifierNotFound.into_error())
}

macro_rules! provide {
    ($($marker:ty: |$tables:pat_param| $table:expr;)*) => {$(
        impl DataProvider<$marker> for Tables {
            fn load(&self, _: DataRequest) -> Result<DataResponse<$marker>, DataError> {
                let $tables = self;
                let payload = DataPayload::from_owned($table?);
                Ok(DataResponse { metadata: Default::default(), payload })
            }
        }
    )*};
}

provide! {
    CollationRootV1: |_| table(ROOT, "data");
    CollationJamoV1: |_| table(ROOT, "jamo");
    CollationSpecialPrimariesV1: |_| table(ROOT, "prim");
    CollationTailoringV1: |own| table(own.name, "data");
    CollationReorderingV1: |own| table(own.name, "reord");
    CollationDiacriticsV1: |own| table(own.name, "dia").or_else(|_| table(ROOT, "dia"));
    CollationMetadataV1: |own| table(own.name, "meta").map(|CollationMetadata { bits }| {
        let bits = match own.has_backward_accents {
            Some(true) => bits | BACKWARD_ACCENTS,
            Some(false) => bits & !BACKWARD_ACCENTS,
            None => bits,
        };
        CollationMetadata { bits }
    });
}

// Unicode never changes a character's decomposition, so the current ones serve.
impl DataProvider<NormalizerNfdDataV1> for Tables {
    fn load(&self, request: DataRequest) -> Result<DataResponse<NormalizerNfdDataV1>, DataError> {
        Baked.load(request)
    }
}

impl DataProvider<NormalizerNfdTablesV1> for Tables {
    fn load(&self, request: DataRequest) -> Result<DataResponse<NormalizerNfdTablesV1>, DataError> {
        Baked.load(request)
    }
}
