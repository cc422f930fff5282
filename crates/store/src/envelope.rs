//! What closes a compressed stream whose frames are already stored.

use std::path::Path;

use blockio::Buffer;
use compress::{Codec, Decoder, Encoding, Envelope, Tally};

use crate::catalog::Frame;
use crate::{Error, Result};

/// That of the stream at `path`, once it has had `frames`, each of which `read` gets from its offset.
pub fn envelope_after(
    frames: &[Frame],
    encoding: Encoding,
    path: &Path,
    read: impl Fn(&Frame, u64, &mut [u8]) -> Result<()>,
) -> Result<Envelope> {
    let (mut envelope, mut decoder) = (Envelope::new(encoding.codec), Decoder::default());
    let (mut stored, mut decoded, mut offset) = (Buffer::default(), Buffer::default(), 0);
    // Only gzip sums up what its frames decode to.
    for frame in frames.iter().filter(|_| encoding.codec == Codec::Gzip) {
        if frame.decoded_bytes > 0 {
            read(frame, offset, stored.reset_to(frame.bytes as usize))?;
            let out = decoded.reset_to(frame.decoded_bytes as usize);
            decoder.decode(encoding, &stored, out).map_err(|error| Error::damaged(path, error))?;
            envelope.add(&Tally::of(out));
        }
        offset += u64::from(frame.bytes);
    }
    Ok(envelope)
}
