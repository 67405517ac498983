//! A block is a run of one chain's records, with their events compressed together.

use arrestor_rules::Time;
use arrestor_rules::audit::{ChainId, Head, Link};
use arrestor_rules::digest::Digest;
use uuid::Uuid;

use super::chains::NewRecord;
use super::records::StoredRecord;

/// Reading one record means opening its whole block, so a large shipment is split.
pub const MAX_BLOCK_RECORDS: usize = 512;
const COMPRESSION_LEVEL: i32 = 1;
const LARGE_BLOCK_BYTES: usize = 32 << 10;
/// No shipment is as large, so a block that claims to be was made by someone else.
const MAX_BLOCK_BYTES: usize = 64 << 20;
/// The words that events have in common, so that a block of a few events is small too. It is part
/// of the stored format, and never changes.
const DICTIONARY: &[u8] = include_bytes!("block_dictionary.txt");

/// A block that is compressed, but has no place in its chain yet.
pub struct NewBlock {
    pub id: ChainId,
    pub records: Vec<NewRecord>,
    pub events: Vec<u8>,
    pub first_at: Time,
    pub last_at: Time,
}

impl NewBlock {
    /// Compresses the records, of which there must be at least one.
    pub fn pack(id: ChainId, records: Vec<NewRecord>) -> Self {
        let lines = Vec::from_iter(records.iter().map(|record| &record.bytes[..])).join(&b'\n');
        // A large block soon has these words itself, and is compressed faster without them.
        let dictionary = if lines.len() < LARGE_BLOCK_BYTES {
            DICTIONARY
        } else {
            &[]
        };
        let events = zstd::bulk::Compressor::with_dictionary(COMPRESSION_LEVEL, dictionary)
            .and_then(|mut compressor| compressor.compress(&lines))
            .expect("any bytes can be compressed");
        let times = || records.iter().map(|record| record.occurred_at);
        Self {
            id,
            events,
            first_at: times().min().unwrap_or_default(),
            last_at: times().max().unwrap_or_default(),
            records,
        }
    }
}

/// Puts the columns of a [`StoredBlock`] in front of the rest of a query.
macro_rules! select_blocks {
    ($rest:literal) => {
        concat!(
            "SELECT sequence, workspace_id, chain, first_position, last_position, first_at, last_at,
                 boot, prev_hash, hmacs, events FROM ledger_blocks ",
            $rest
        )
    };
}
pub(crate) use select_blocks;

#[derive(sqlx::FromRow)]
pub struct StoredBlock {
    pub sequence: i64,
    pub workspace_id: String,
    pub chain: String,
    pub first_position: i64,
    pub last_position: i64,
    pub first_at: Time,
    pub last_at: Time,
    pub boot: Uuid,
    prev_hash: Vec<u8>,
    hmacs: Vec<u8>,
    events: Vec<u8>,
}

impl StoredBlock {
    /// The events, one to a line. A damaged block has none, so that it blocks nothing. An export
    /// then shows its records as missing.
    pub fn lines(&self) -> Vec<u8> {
        let lines = zstd::bulk::Decompressor::with_dictionary(DICTIONARY)
            .and_then(|mut decompressor| decompressor.decompress(&self.events, self.size()));
        lines.unwrap_or_else(|why| {
            tracing::error!(
                workspace_id = self.workspace_id,
                "records {} to {} of the audit chain `{}` were damaged in the database: {why}",
                self.first_position,
                self.last_position,
                self.chain
            );
            Vec::new()
        })
    }

    /// How many bytes the events take once they are decompressed.
    fn size(&self) -> usize {
        let stated = zstd::zstd_safe::get_frame_content_size(&self.events);
        let stated = stated.ok().flatten().unwrap_or(0);
        stated.min(MAX_BLOCK_BYTES as u64) as usize
    }

    /// The records. Their hashes are worked out, so a change to any of them shows where the next
    /// block or a checkpoint takes the chain up.
    pub fn records(&self) -> Vec<StoredRecord> {
        let id = ChainId {
            workspace_id: self.workspace_id.clone(),
            chain: self.chain.clone(),
        };
        let mut head = Head {
            position: self.first_position - 1,
            hash: Digest(self.prev_hash[..].try_into().unwrap_or_default()),
        };
        let (hmacs, _) = self.hmacs.as_chunks();
        let mut records = Vec::new();
        for (event, hmac) in split_lines(&self.lines()).zip(hmacs) {
            let link = Link::after(&id, head, Digest(*hmac), event);
            head = link.as_head();
            records.push(StoredRecord {
                link,
                event: event.to_vec(),
            });
        }
        records
    }
}

/// Splits at line breaks, and leaves out empty lines.
pub fn split_lines(lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    let ends = memchr::memchr_iter(b'\n', lines).chain([lines.len()]);
    let mut start = 0;
    ends.filter_map(move |end| {
        let line = &lines[start..end];
        start = end + 1;
        (!line.is_empty()).then_some(line)
    })
}

#[cfg(test)]
mod tests {
    use arrestor_rules::audit::{ChainKeys, Event};

    use super::*;

    /// Stores these events as a block, and returns it with the links that their chain gave them.
    fn stored(events: &[&str]) -> (StoredBlock, Vec<Link>) {
        let id = ChainId::main("acme");
        let keys = ChainKeys::new(&[[7; 32]]);
        let about = Event::new("ANY", Time::UNIX_EPOCH, "acme", ());
        let mut head = Head::default();
        keys.append(&id, &mut head, b"an earlier record");

        let link = |event: &&str| keys.append(&id, &mut head, event.as_bytes());
        let links = Vec::from_iter(events.iter().map(link));
        let record = |event: &&str| NewRecord::of(&about, event.as_bytes().into());
        let block = NewBlock::pack(id, events.iter().map(record).collect());
        let stored = StoredBlock {
            sequence: 1,
            workspace_id: block.id.workspace_id,
            chain: block.id.chain,
            first_position: 2,
            last_position: head.position,
            first_at: block.first_at,
            last_at: block.last_at,
            boot: Uuid::nil(),
            prev_hash: links[0].prev_hash.0.into(),
            hmacs: links.iter().flat_map(|link| link.hmac.0).collect(),
            events: block.events,
        };
        (stored, links)
    }

    #[test]
    fn a_block_gives_back_the_very_records_that_went_in() {
        assert_comes_back(&["{\"a\": \"é\"}\r", " {}", "\0"]);
        assert_comes_back(&["short", &"long".repeat(LARGE_BLOCK_BYTES)]);
    }

    fn assert_comes_back(events: &[&str]) {
        let (block, links) = stored(events);
        let records = block.records();
        assert_eq!(records.len(), events.len());
        for ((record, event), link) in records.iter().zip(events).zip(links) {
            assert_eq!(record.event, event.as_bytes());
            assert_eq!(record.link.as_head(), link.as_head());
            assert_eq!(record.link.head_before(), link.head_before());
        }
    }

    #[test]
    fn a_block_that_is_cut_short_has_no_records() {
        let (mut block, _) = stored(&["one", "two"]);
        while block.events.pop().is_some() {
            assert!(block.records().is_empty());
        }
    }

    #[test]
    fn the_dictionary_is_the_one_that_stored_blocks_need() {
        assert_eq!(crc32fast::hash(DICTIONARY), 0x2fd6d034);
    }
}
