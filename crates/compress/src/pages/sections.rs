//! The stored form of the streams. Numbers have 32 bits, and are little-endian.
//!
//! First come the lengths: of the prediction, of a plane, and of the seven other streams. Then the
//! prediction, and then a section for each of those streams and for each plane. A section is its
//! length and the codec's frame, or just one byte if the stream only repeats that.

use super::streams::SplitFrame;
use crate::Error;
use crate::codec::{Compressor, bound};
use crate::error::Malformed;
use crate::planes::Prediction;

/// Short items are filled up in the planes. This bounds what a reader allocates for them.
pub const PLANES_EXPANSION_MAX: usize = 2;
const NUMBER_BYTES: usize = 4;

/// Writes at the start of `buffer`, which only ever grows, and returns the length.
pub fn write(
    streams: &SplitFrame,
    prediction: &Prediction,
    compressor: &mut Compressor,
    buffer: &mut Vec<u8>,
) -> Result<usize, Error> {
    let SplitFrame { headers, pointers: [a, b, c, d], planes, tails, rest } = streams;
    let plain = [headers, a, b, c, d, tails, rest].map(Vec::as_slice);
    let lengths =
        [prediction.head_bytes(), planes.item_count()].into_iter().chain(plain.map(<[u8]>::len));
    let start: Vec<_> = lengths.flat_map(number).chain(prediction.to_bytes()).collect();
    room(buffer, 0, start.len()).copy_from_slice(&start);

    let mut end = start.len();
    for stream in plain.into_iter().chain((0..prediction.head_bytes()).map(|at| planes.plane(at))) {
        let section = room(buffer, end, NUMBER_BYTES + bound(stream.len()));
        let (length, body) = section.split_at_mut(NUMBER_BYTES);
        let bytes = if stream.is_empty() || stream[1..] == stream[..stream.len() - 1] {
            body[0] = stream.first().copied().unwrap_or(0);
            1
        } else {
            compressor.compress(stream, body)?
        };
        length.copy_from_slice(&number(bytes));
        end += NUMBER_BYTES + bytes;
    }
    Ok(end)
}

fn number(value: usize) -> [u8; NUMBER_BYTES] {
    (value as u32).to_le_bytes()
}

fn room(buffer: &mut Vec<u8>, start: usize, bytes: usize) -> &mut [u8] {
    if buffer.len() < start + bytes {
        buffer.resize(start + bytes, 0);
    }
    &mut buffer[start..start + bytes]
}

/// Fills `streams`, which are to give `output_bytes`.
pub fn read(
    mut stored: &[u8],
    output_bytes: usize,
    mut decompress: impl FnMut(&[u8], &mut [u8]) -> Result<(), Malformed>,
    streams: &mut SplitFrame,
) -> Result<Prediction, Malformed> {
    let SplitFrame { headers, pointers: [a, b, c, d], planes, tails, rest } = streams;
    let mut plain = [headers, a, b, c, d, tails, rest];
    let (head_bytes, item_count) = (take_number(&mut stored)?, take_number(&mut stored)?);
    // Only the headers add to the input, and only a little.
    let mut bytes_left = output_bytes + output_bytes / 1024;
    for stream in &mut plain {
        let bytes = take_number(&mut stored)?;
        bytes_left = bytes_left.checked_sub(bytes).ok_or(Malformed)?;
        stream.resize(bytes, 0);
    }
    let prediction = Prediction::parse(stored.split_off(..head_bytes).ok_or(Malformed)?)?;
    if item_count.saturating_mul(head_bytes) > output_bytes * PLANES_EXPANSION_MAX {
        return Err(Malformed);
    }
    planes.reset(item_count, &prediction);

    let mut read_section = |stream: &mut [u8]| {
        let bytes = take_number(&mut stored)?;
        match stored.split_off(..bytes).ok_or(Malformed)? {
            [only] => stream.fill(*only),
            frame => decompress(frame, stream)?,
        }
        Ok(())
    };
    plain.into_iter().try_for_each(|stream| read_section(stream))?;
    (0..head_bytes).try_for_each(|at| read_section(planes.plane_mut(at)))?;
    stored.is_empty().then_some(prediction).ok_or(Malformed)
}

fn take_number(stored: &mut &[u8]) -> Result<usize, Malformed> {
    let (bytes, rest) = stored.split_first_chunk().ok_or(Malformed)?;
    *stored = rest;
    Ok(u32::from_le_bytes(*bytes) as usize)
}
