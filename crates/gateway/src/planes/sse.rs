//! Finds the data of server-sent events in a stream that arrives in arbitrary pieces.

#[derive(Default)]
pub struct Decoder {
    line: Vec<u8>,
    data: Vec<u8>,
    /// A piece ended in CR, so an LF that starts the next one ends no further line.
    after_cr: bool,
    /// Whether an event had an id, from which the client can resume.
    pub resumable: bool,
}

impl Decoder {
    /// The data of each event that this piece completes.
    pub fn feed(&mut self, mut piece: &[u8]) -> Vec<Vec<u8>> {
        let mut events = Vec::new();
        while !piece.is_empty() {
            if std::mem::take(&mut self.after_cr) {
                piece = piece.strip_prefix(b"\n").unwrap_or(piece);
            }
            let Some(end) = memchr::memchr2(b'\r', b'\n', piece) else { break };
            self.line.extend_from_slice(&piece[..end]);
            self.after_cr = piece[end] == b'\r';
            piece = &piece[end + 1..];
            events.extend(self.end_line());
        }
        self.line.extend_from_slice(piece);
        events
    }

    fn end_line(&mut self) -> Option<Vec<u8>> {
        if self.line.is_empty() {
            return self.data.pop().map(|_| std::mem::take(&mut self.data));
        }
        if let Some(data) = self.line.strip_prefix(b"data:") {
            self.data.extend_from_slice(data.strip_prefix(b" ").unwrap_or(data));
            self.data.push(b'\n');
        }
        self.resumable |= self.line.starts_with(b"id:");
        self.line.clear();
        None
    }

    /// How much of an unfinished event is held.
    pub fn buffered(&self) -> usize {
        self.line.len() + self.data.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_however_the_stream_is_cut() {
        let stream =
            b": keep-alive\n\nevent: message\r\ndata: one\r\ndata:two\r\n\r\nid: 7\rdata: three\r\rdata: cut";
        for size in 1..stream.len() {
            let mut decoder = Decoder::default();
            let events: Vec<_> = stream.chunks(size).flat_map(|piece| decoder.feed(piece)).collect();
            assert_eq!(events, [b"one\ntwo".to_vec(), b"three".to_vec()], "pieces of {size}");
            assert!(decoder.resumable);
        }
    }
}
