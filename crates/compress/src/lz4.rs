//! LZ4 frames around lz4_flex's block codec.
//!
//! Its own frame types allocate and copy for every frame, and its reader takes a cut frame for a
//! whole one.

use crate::{Codec, Error};

/// Magic; version 1 with independent blocks; blocks of up to 4 MiB; the header's checksum.
const HEADER: [u8; 7] = [0x04, 0x22, 0x4D, 0x18, 0x60, 0x70, 0x73];
const BLOCK_BYTES_MAX: usize = 4 << 20;
/// Set in a block's length if the block is not compressed.
const VERBATIM: u32 = 1 << 31;
const END_MARK: [u8; 4] = [0; 4];

pub fn encode(input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    output[..HEADER.len()].copy_from_slice(&HEADER);
    let mut end = HEADER.len();
    for block in input.chunks(BLOCK_BYTES_MAX) {
        let (length_field, body) = output[end..].split_at_mut(4);
        let mut length = lz4_flex::block::compress_into(block, body).map_err(fail)?;
        let mut flag = 0;
        if length >= block.len() {
            body[..block.len()].copy_from_slice(block);
            (length, flag) = (block.len(), VERBATIM);
        }
        length_field.copy_from_slice(&(length as u32 | flag).to_le_bytes());
        end += 4 + length;
    }
    output[end..end + END_MARK.len()].copy_from_slice(&END_MARK);
    Ok(end + END_MARK.len())
}

pub fn decode(frame: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    let mut rest = frame.strip_prefix(&HEADER).ok_or_else(|| fail("unknown frame header"))?;
    let mut filled = 0;
    while rest != END_MARK {
        let cut = || fail("the frame is cut short");
        let (length_field, after) = rest.split_first_chunk().ok_or_else(cut)?;
        let length = u32::from_le_bytes(*length_field);
        let (body, after) =
            after.split_at_checked((length & !VERBATIM) as usize).ok_or_else(cut)?;
        let room = &mut output[filled..];
        filled += if length & VERBATIM == 0 {
            lz4_flex::block::decompress_into(body, room).map_err(fail)?
        } else {
            let room = room.get_mut(..body.len());
            room.ok_or_else(|| fail("the frame holds more than expected"))?.copy_from_slice(body);
            body.len()
        };
        rest = after;
    }
    Ok(filled)
}

fn fail(detail: impl ToString) -> Error {
    Error::new(Codec::Lz4, detail)
}
