//! One frame in, one frame out.

use crate::codec::{self, Compressor, Decompressor};
use crate::columns::{self, ColumnsDecoder, ColumnsEncoder};
use crate::pages::{self, PagesDecoder, PagesEncoder};
use crate::spec::FilterName;
use crate::{Codec, Encoding, Error, Filter, Spec, Tally};

/// What [`Encoder::encode`] made.
pub struct Encoded {
    /// The length of the frame.
    pub bytes: usize,
    /// What the stream's [`Envelope`](crate::Envelope) needs to know about it.
    pub tally: Tally,
}

/// Makes frames. It keeps its tables between calls, so a thread should keep its encoder.
pub struct Encoder {
    codec: Codec,
    compressor: Compressor,
    filter: Option<FilterEncoder>,
}

enum FilterEncoder {
    Pages(Box<PagesEncoder>),
    Columns(Box<ColumnsEncoder>),
}

impl Encoder {
    /// An encoder for the filter, codec and level of `spec`.
    pub fn new(spec: Spec) -> Result<Self, Error> {
        Ok(Self {
            codec: spec.codec,
            compressor: Compressor::new(spec.codec, spec.level)?,
            filter: spec.filter.map(|name| match name {
                FilterName::Pages => FilterEncoder::Pages(Box::default()),
                FilterName::Columns => FilterEncoder::Columns(Box::default()),
            }),
        })
    }

    /// Room that is enough for the frame of any `input_bytes`, in any codec.
    pub const fn bound(input_bytes: usize) -> usize {
        codec::bound(input_bytes)
    }

    /// Writes one frame at the start of `output`, which has at least [`Encoder::bound`] bytes.
    pub fn encode(&mut self, input: &[u8], output: &mut [u8]) -> Result<Encoded, Error> {
        let bytes = match &mut self.filter {
            Some(FilterEncoder::Pages(it)) => it.encode(&mut self.compressor, input, output)?,
            Some(FilterEncoder::Columns(it)) => it.encode(&mut self.compressor, input, output)?,
            None => self.compressor.compress(input, output)?,
        };
        let tally = if self.codec == Codec::Gzip { Tally::of(input) } else { Tally::default() };
        Ok(Encoded { bytes, tally })
    }
}

/// Reads the frames of any encoding. A thread should keep its decoder.
#[derive(Default)]
pub struct Decoder {
    decompressor: Decompressor,
    pages: PagesDecoder,
    columns: Option<Box<ColumnsDecoder>>,
}

impl Decoder {
    /// Decodes `frame`, which must fill `output` exactly. Damage may go unnoticed, so the caller
    /// checks the result against the checksum of the original.
    pub fn decode(
        &mut self,
        encoding: Encoding,
        frame: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        let Encoding { codec, filter } = encoding;
        let decompressor = &mut self.decompressor;
        match (filter, frame) {
            (Some(Filter::Pages), [columns::MAGIC, body @ ..]) => {
                self.columns.get_or_insert_default().decode(decompressor, codec, body, output)
            }
            (Some(Filter::Pages), [pages::PASSED_OVER | pages::REGROUPED, ..]) => {
                self.pages.decode(decompressor, codec, frame, output)
            }
            _ => decompressor.decompress(codec, frame, output),
        }
    }
}
