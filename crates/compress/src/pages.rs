//! The `pages` filter.
//!
//! Rows of a table are alike column by column, which a codec that looks for repeated strings makes
//! little of. So the first bytes of each item, its *head*, go to one *plane* for each position,
//! as differences from the item before where that helps. The rest of it, its *tail*, stays in
//! row order, where text finds its repeats. Each plane is then compressed by itself.
//!
//! - Only [`FoundPages`] are regrouped; any other bytes pass through.
//! - `tuner` chooses a [`Prediction`] by trying some, or none.
//! - `streams` splits the frame by that prediction, and joins it again.
//! - `sections` has the codec compress each stream.

mod sections;
mod streams;
#[cfg(test)]
mod tests;
mod tuner;

use self::streams::SplitFrame;
use crate::planes::Prediction;

use self::tuner::Tuner;
use crate::codec::{Compressor, Decompressor};
use crate::error::Malformed;
use crate::found_pages::FoundPages;
use crate::{Codec, Error};

/// The first byte of a frame that is the codec's frame of the input.
pub const PASSED_OVER: u8 = 0;
/// The first byte of a frame of sections.
pub const REGROUPED: u8 = 1;

#[derive(Default)]
pub struct PagesEncoder {
    tuner: Tuner,
    regrouper: Regrouper,
    rejoined: Vec<u8>,
}

/// Makes frames of sections, in buffers that it keeps.
#[derive(Default)]
struct Regrouper {
    streams: SplitFrame,
    buffer: Vec<u8>,
}

impl Regrouper {
    fn regroup(
        &mut self,
        compressor: &mut Compressor,
        survey: &FoundPages<'_>,
        prediction: &Prediction,
    ) -> Result<&[u8], Error> {
        self.streams.split(survey, prediction);
        let bytes = sections::write(&self.streams, prediction, compressor, &mut self.buffer)?;
        Ok(&self.buffer[..bytes])
    }
}

impl PagesEncoder {
    pub fn encode(
        &mut self,
        compressor: &mut Compressor,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<usize, Error> {
        let (kind, body) = output.split_first_mut().expect("the bound is never zero");
        *kind = PASSED_OVER;
        let survey = FoundPages::of(input);
        let Some(choice) = self.tuner.choose(&survey, &mut self.regrouper, compressor)? else {
            return Ok(1 + compressor.compress(input, body)?);
        };
        let regrouped = self.regrouper.regroup(compressor, &survey, &choice.prediction)?;
        let bytes = regrouped.len();
        if choice.is_in_doubt || bytes >= input.len() {
            let plain_bytes = compressor.compress(input, body)?;
            if plain_bytes <= bytes {
                self.tuner.reject();
                return Ok(1 + plain_bytes);
            }
        }
        body[..bytes].copy_from_slice(regrouped);
        self.tuner.note(input.len(), bytes);

        // A checksum would find a fault of ours only at the restore, when the source is gone.
        self.rejoined.resize(input.len(), 0);
        if self.regrouper.streams.join(&choice.prediction, &mut self.rejoined).is_err()
            || self.rejoined != input
        {
            debug_assert!(false, "the pages filter did not give its input back");
            return Ok(1 + compressor.compress(input, body)?);
        }
        *kind = REGROUPED;
        Ok(1 + bytes)
    }
}

#[derive(Default)]
pub struct PagesDecoder {
    streams: SplitFrame,
}

impl PagesDecoder {
    pub fn decode(
        &mut self,
        decompressor: &mut Decompressor,
        codec: Codec,
        frame: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        let result = match frame.split_first() {
            Some((&PASSED_OVER, body)) => return decompressor.decompress(codec, body, output),
            Some((&REGROUPED, body)) => {
                let decompress = |stored: &[u8], stream: &mut [u8]| {
                    decompressor.decompress(codec, stored, stream).map_err(|_| Malformed)
                };
                sections::read(body, output.len(), decompress, &mut self.streams)
                    .and_then(|prediction| self.streams.join(&prediction, output))
            }
            _ => Err(Malformed),
        };
        result.map_err(|Malformed| Error::new(codec, "the regrouped pages do not fit together"))
    }
}
