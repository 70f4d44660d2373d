//! From nodes to text.

use std::io;

use libyaml_safer::{
    Emitter, Encoding, ErrorKind, Event, MappingStyle, ScalarStyle, SequenceStyle, TagDirective,
};

use super::{Kind, Node, Tag, parse};
use crate::lua::failure::{Failure, Result};
use crate::lua::natives::formats::{MAX_TEXT_LEN, text_is_too_long};

/// It stands for a backslash that the emitter must not escape, and is as wide.
const BACKSLASH: char = '\u{10ffff}';
/// It stands for an empty scalar, before which Tarantool writes a space and the emitter does not.
const NOTHING: char = '\u{10fffe}';

struct Output(Vec<u8>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_LEN {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn document(nodes: Vec<Node>, tag: Option<Tag>) -> Result<String> {
    let directives = tag.map(directives).transpose()?.unwrap_or_default();
    let events =
        [Event::stream_start(Encoding::Utf8), Event::document_start(None, &directives, false)]
            .into_iter()
            .chain(nodes.into_iter().map(event))
            .chain([Event::document_end(false), Event::stream_end()]);
    let mut output = Output(Vec::new());
    emit(events, &mut output).map_err(|error| match error.kind() {
        ErrorKind::Io => text_is_too_long(),
        _ => Failure::from(error.problem()),
    })?;
    Ok(String::from_utf8_lossy(&output.0).replace(BACKSLASH, "\\").replace(NOTHING, ""))
}

fn emit(
    mut events: impl Iterator<Item = Event>,
    output: &mut Output,
) -> Result<(), libyaml_safer::Error> {
    let mut emitter = Emitter::new();
    emitter.set_output(output);
    emitter.set_unicode(true);
    events.try_for_each(|event| emitter.emit(event))
}

/// Only the parser can make a directive.
fn directives((handle, prefix): Tag) -> Result<Vec<TagDirective>> {
    let mut directives = parse::directives(b"%TAG ! !\n---\n")?;
    if let Some(directive) = directives.first_mut() {
        (directive.handle, directive.prefix) = (handle, prefix);
    }
    Ok(directives)
}

fn event(node: Node) -> Event {
    let (anchor, text) = (node.anchor.as_deref(), node.text.unwrap_or_default());
    match node.kind {
        Kind::Plain if text.is_empty() => {
            Event::scalar(None, None, &NOTHING.to_string(), true, true, ScalarStyle::Any)
        }
        Kind::Plain => scalar(&text, ScalarStyle::Any),
        Kind::Quoted => scalar(&text, ScalarStyle::SingleQuoted),
        Kind::Literal => scalar(&text, ScalarStyle::Literal),
        Kind::Binary => {
            let (tag, text) = (Some("tag:yaml.org,2002:binary"), String::from_utf8_lossy(&text));
            Event::scalar(None, tag, &text, false, false, ScalarStyle::Any)
        }
        Kind::Alias => Event::alias(anchor.unwrap_or_default()),
        Kind::Sequence => Event::sequence_start(anchor, None, true, SequenceStyle::Block),
        Kind::FlowSequence => Event::sequence_start(anchor, None, true, SequenceStyle::Flow),
        Kind::SequenceEnd => Event::sequence_end(),
        Kind::Mapping => Event::mapping_start(anchor, None, true, MappingStyle::Block),
        Kind::FlowMapping => Event::mapping_start(anchor, None, true, MappingStyle::Flow),
        Kind::MappingEnd => Event::mapping_end(),
    }
}

fn scalar(bytes: &[u8], style: ScalarStyle) -> Event {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let code = u32::from(character);
            match character {
                '\u{80}'..='\u{84}' | '\u{86}'..='\u{9f}' => {
                    text += &format!("{BACKSLASH}u{code:04X}")
                }
                BACKSLASH | NOTHING => text += &format!("{BACKSLASH}U{code:08X}"),
                _ => text.push(character),
            }
        }
        text.extend(chunk.invalid().iter().map(|byte| format!("{BACKSLASH}x{byte:02X}")));
    }
    let style = if text.contains(BACKSLASH) { ScalarStyle::DoubleQuoted } else { style };
    Event::scalar(None, None, &text, true, true, style)
}
