//! The text header of an xlog or a snapshot.

use super::FileKind;
use crate::proto::{InstanceUuid, Stamps, Vclock, Version};

const FORMAT: &str = "0.13";
/// Tarantool 1.6, with the same blocks.
const OLD_FORMAT: &str = "0.12";
/// The stamps follow this in the version, which is free text. Tarantool warns of a line that it does not know.
const STAMPS_LABEL: &str = " after ";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Meta {
    /// The release that created the file, or the one that lycosa follows.
    pub writer: Version,
    /// The file is lycosa's, not Tarantool's.
    pub is_ours: bool,
    pub instance: InstanceUuid,
    pub vclock: Vclock,
    /// Of the last rows before `vclock`.
    pub stamps: Stamps,
    /// The `vclock` of the xlog before this one. Tarantool notices a missing file by it.
    pub previous: Option<Vclock>,
}

fn title(kind: FileKind) -> &'static str {
    if kind == FileKind::Snapshot { "SNAP" } else { "XLOG" }
}

impl Meta {
    /// Two vclocks of 32 components take under 2 KiB, and so do the stamps.
    pub const MAX_LEN: usize = 4096;

    pub fn new(instance: InstanceUuid, vclock: Vclock, stamps: Stamps) -> Self {
        Self { writer: Version::OURS, is_ours: true, instance, vclock, stamps, previous: None }
    }

    pub fn encode(&self, kind: FileKind) -> Vec<u8> {
        let Self { writer, instance, vclock, stamps, previous, .. } = self;
        let stamps =
            stamps.iter().next().map(|_| format!("{STAMPS_LABEL}{stamps}")).unwrap_or_default();
        let previous =
            previous.as_ref().map(|vclock| format!("PrevVClock: {vclock}\n")).unwrap_or_default();
        let (title, release) = (title(kind), env!("CARGO_PKG_VERSION"));
        format!("{title}\n{FORMAT}\nVersion: {writer}-lycosa-{release}{stamps}\nInstance: {instance}\nVClock: {vclock}\n{previous}\n")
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
        let meta = Self {
            writer: value("Version").and_then(Version::parse).unwrap_or_default(),
            is_ours: value("Version").is_some_and(|version| version.contains("lycosa")),
            instance: value("Instance")
                .or(value("Server"))
                .and_then(|text| text.parse().ok())
                .ok_or("it has no instance UUID")?,
            vclock: value("VClock").and_then(|text| text.parse().ok()).ok_or("it has no vclock")?,
            stamps: value("Version")
                .and_then(|text| text.split_once(STAMPS_LABEL)?.1.parse().ok())
                .unwrap_or_default(),
            previous: value("PrevVClock").and_then(|text| text.parse().ok()),
        };
        Ok((meta, len + 2))
    }
}
