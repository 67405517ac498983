//! The gateway must have seen, as data, exactly what a client will read from the stream that it passes on.

use arrestor_rules::sse::{Decoder, Event};

const BOM: &str = "\u{feff}";

fn decode(stream: &[u8], piece_size: usize) -> Vec<Event> {
    let mut decoder = Decoder::default();
    for piece in stream.chunks(piece_size) {
        decoder.feed(piece);
    }
    decoder.complete.into()
}

/// Returns the data of each event, by the rules of the HTML standard.
fn as_a_client_reads(stream: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(stream)
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    let text = text.strip_prefix(BOM).unwrap_or(&text);

    let mut events = Vec::new();
    let mut data = Vec::new();
    for line in text.split_inclusive('\n') {
        let Some(line) = line.strip_suffix('\n') else {
            break;
        };
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        if field == "data" {
            data.push(value.strip_prefix(' ').unwrap_or(value));
        } else if line.is_empty() && !data.is_empty() {
            events.push(data.join("\n"));
            data.clear();
        }
    }
    events
}

/// The input is a stream of server-sent events.
pub fn check(stream: &[u8]) -> Option<()> {
    let events = decode(stream, stream.len().max(1));
    for piece_size in [1, 2, 3, 7] {
        assert_eq!(decode(stream, piece_size), events);
    }

    let seen = events
        .iter()
        .filter_map(|event| event.data.as_deref().map(String::from_utf8_lossy));
    let seen = Vec::from_iter(seen.map(String::from));
    // Clients differ on a byte order mark after the start.
    let text = String::from_utf8_lossy(stream);
    let has_later_bom =
        text.trim_start_matches(BOM).contains(BOM) || stream.starts_with(BOM.repeat(2).as_bytes());
    if !has_later_bom {
        assert_eq!(as_a_client_reads(stream), seen);
    }

    let passed_on = Vec::from_iter(events.into_iter().flat_map(Event::encode));
    assert_eq!(as_a_client_reads(&passed_on), seen);
    Some(())
}
