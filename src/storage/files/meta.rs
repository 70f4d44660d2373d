//! The text header of an xlog or a snapshot.

use super::FileKind;
use super::backup_mark::BackupMark;
use crate::proto::{InstanceUuid, Stamps, Vclock, Version};
use crate::storage::Author;
use crate::storage::Dialect;

const FORMAT: &str = "0.13";
/// Tarantool 1.6, with the same blocks.
const OLD_FORMAT: &str = "0.12";
/// The stamps follow this in the version, which is free text. Tarantool warns of a line that it does not know.
const STAMPS_LABEL: &str = " after ";
/// Every lycosa but the first has this in its version, and orders keys as Tarantool does.
const COLLATIONS: &str = "icu=72";
/// These two start words of the version. They come before the stamps, which take the rest of the line.
const ROWS_LABEL: &str = "rows=";
const BACKUP_LABEL: &str = "backup=";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Meta {
    /// The release that created the file, or the one that lycosa follows.
    pub writer: Version,
    /// The file is lycosa's, not Tarantool's.
    pub is_ours: bool,
    pub is_first_lycosa: bool,
    pub instance: InstanceUuid,
    pub vclock: Vclock,
    /// These are the stamps of the last rows before `vclock`.
    pub stamps: Stamps,
    /// The `vclock` of the xlog before this one. Tarantool notices a missing file by it.
    pub previous: Option<Vclock>,
    /// A snapshot has this, unless it is Tarantool's or an earlier lycosa's.
    pub row_count: Option<u64>,
    /// The file has been copied into this backup.
    pub backup: Option<BackupMark>,
}

fn title(kind: FileKind) -> &'static str {
    if kind == FileKind::Snapshot { "SNAP" } else { "XLOG" }
}

impl Meta {
    /// Two vclocks of 32 components take under 2 KiB, and so do the stamps.
    pub const MAX_LEN: usize = 4096;

    pub fn new(instance: InstanceUuid, vclock: Vclock, stamps: Stamps) -> Self {
        let (writer, (previous, row_count, backup)) = (Version::OURS, Default::default());
        Self {
            writer,
            is_ours: true,
            is_first_lycosa: false,
            instance,
            vclock,
            stamps,
            previous,
            row_count,
            backup,
        }
    }

    pub fn dialect(&self) -> Dialect {
        Dialect::new(self.writer, Author::new(self.is_ours, self.is_first_lycosa))
    }

    pub fn encode(&self, kind: FileKind) -> Vec<u8> {
        let Self { writer, instance, vclock, stamps, previous, row_count, backup, .. } = self;
        let rows = row_count.map(|count| format!(" {ROWS_LABEL}{count}")).unwrap_or_default();
        let backup =
            backup.as_ref().map(|mark| format!(" {BACKUP_LABEL}{mark}")).unwrap_or_default();
        let stamps =
            stamps.iter().next().map(|_| format!("{STAMPS_LABEL}{stamps}")).unwrap_or_default();
        let previous =
            previous.as_ref().map(|vclock| format!("PrevVClock: {vclock}\n")).unwrap_or_default();
        let (title, release) = (title(kind), env!("CARGO_PKG_VERSION"));
        format!("{title}\n{FORMAT}\nVersion: {writer}-lycosa-{release} {COLLATIONS}{rows}{backup}{stamps}\nInstance: {instance}\nVClock: {vclock}\n{previous}\n")
            .into_bytes()
    }

    /// Reads the header at the start of `bytes`, and returns its length too.
    pub fn decode(bytes: &[u8], kind: FileKind) -> Result<(Self, usize), &'static str> {
        let len = bytes.windows(2).position(|pair| pair == b"\n\n").ok_or("it has no end")?;
        let mut lines = str::from_utf8(&bytes[..len]).map_err(|_| "it is not text")?.lines();
        if lines.next() != Some(title(kind)) {
            return Err("it names another file type");
        }
        if !matches!(lines.next(), Some(FORMAT | OLD_FORMAT)) {
            return Err("its format version is neither 0.13 nor 0.12");
        }
        let value = |key: &str| {
            lines.clone().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).map(str::trim)
        };
        let word = |label| value("Version")?.split(' ').find_map(|word| word.strip_prefix(label));
        let is_ours = value("Version").is_some_and(|version| version.contains("lycosa"));
        let meta = Self {
            writer: value("Version").and_then(Version::parse).unwrap_or_default(),
            is_ours,
            is_first_lycosa: is_ours && word(COLLATIONS).is_none(),
            instance: value("Instance")
                .or(value("Server"))
                .and_then(|text| text.parse().ok())
                .ok_or("it has no instance UUID")?,
            vclock: value("VClock").and_then(|text| text.parse().ok()).ok_or("it has no vclock")?,
            stamps: value("Version")
                .and_then(|text| text.split_once(STAMPS_LABEL)?.1.parse().ok())
                .unwrap_or_default(),
            previous: value("PrevVClock").and_then(|text| text.parse().ok()),
            row_count: word(ROWS_LABEL).and_then(|text| text.parse().ok()),
            backup: word(BACKUP_LABEL).and_then(|text| text.parse().ok()),
        };
        Ok((meta, len + 2))
    }
}

/// A valid `header`, whoever wrote it, with `mark` in the place of any earlier one.
#[cfg(feature = "cli")]
pub fn with_mark(header: &str, mark: &BackupMark) -> String {
    const KEY: &str = "Version:";
    let version = header.lines().find_map(|line| line.strip_prefix(KEY)).unwrap_or_default();
    let (words, stamps) = version.split_at(version.find(STAMPS_LABEL).unwrap_or(version.len()));
    let mut words = words.split_whitespace().filter(|word| !word.starts_with(BACKUP_LABEL));
    let release = words.next().unwrap_or("0.0.0");
    // Readers take the release's number up to a dash.
    let dash = if release.contains('-') { "" } else { "-0" };
    let rest: String = words.flat_map(|word| [" ", word]).collect();
    let version = format!("{KEY} {release}{dash}{rest} {BACKUP_LABEL}{mark}{stamps}");
    let mut lines: Vec<_> = header.lines().filter(|line| !line.starts_with(KEY)).collect();
    lines.insert(lines.len().min(2), &version);
    lines.join("\n") + "\n"
}

#[cfg(all(test, feature = "cli"))]
mod tests {
    use super::*;

    #[test]
    fn a_backups_mark_changes_nothing_else_in_a_header_and_replaces_an_earlier_one() {
        let mark = |file_count, time| BackupMark {
            file_count,
            end: "{0: 2, 1: 9}".parse().unwrap(),
            time,
        };
        let (first, second) = (mark(1, None), mark(2, Some(std::time::SystemTime::now())));
        for version in [
            "",
            "Version: 2.11.5\n",
            "Version: 2.6.0-0-g47aa4e01e\n",
            "Version: 2.11.5-lycosa-0.1.0 rows=7 after 1:5:41d:ff\n",
        ] {
            let instance = InstanceUuid::random();
            let header = format!("SNAP\n0.13\n{version}Instance: {instance}\nVClock: {{1: 5}}\n\n");
            let decode = |text: &str| Meta::decode(text.as_bytes(), FileKind::Snapshot).unwrap();
            let marked = with_mark(&with_mark(&header, &first), &second);
            let expected = Meta { backup: Some(second.clone()), ..decode(&header).0 };
            assert_eq!(decode(&marked), (expected, marked.len()));
        }
    }
}
