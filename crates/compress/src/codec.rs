//! The codecs themselves, behind one call each way.

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};
use zstd::zstd_safe::{CParameter, ParamSwitch};

use crate::survey::{self, Nature};
use crate::{Codec, Error, lz4};

/// Noise is passed on as it is unless a quick try saves this fraction of it.
const WORTHWHILE_SAVING_DIVISOR: usize = 64;

type Zstd = zstd::bulk::Compressor<'static>;

enum CodecState {
    None,
    Zstd(Zstd),
    Lz4,
    Gzip(Compress),
}

pub struct Compressor {
    state: CodecState,
    /// zstd:1, which gets through noise and zeros at memory speed. Absent if `state` does too.
    quick: Option<Zstd>,
    /// Whether it is zstd at a level that was chosen for its speed.
    is_hasty: bool,
    for_planes: Option<Zstd>,
}

/// Room that is enough for the frame of any `input_bytes`, in any codec.
pub const fn bound(input_bytes: usize) -> usize {
    input_bytes + input_bytes / 7 + 1024
}

impl Compressor {
    pub fn new(codec: Codec, level: i32) -> Result<Self, Error> {
        let zstd = |level| Zstd::new(level).map_err(|error| Error::new(Codec::Zstd, error));
        let state = match codec {
            Codec::None => CodecState::None,
            Codec::Zstd => CodecState::Zstd(zstd(level)?),
            Codec::Lz4 => CodecState::Lz4,
            Codec::Gzip => CodecState::Gzip(deflater(level as u32)),
        };
        let is_slow =
            codec == Codec::Gzip || codec == Codec::Zstd && !(..0).contains(&level) && level != 1;
        let (quick, is_hasty) =
            (is_slow.then(|| zstd(1)).transpose()?, codec == Codec::Zstd && !is_slow);
        Ok(Self { state, quick, is_hasty, for_planes: None })
    }

    /// Writes one frame at the start of `output`, and returns its length.
    pub fn compress(&mut self, input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
        if let Some(bytes) = self.try_shortcut(input, output)? {
            return Ok(bytes);
        }
        match &mut self.state {
            CodecState::None => {
                output[..input.len()].copy_from_slice(input);
                Ok(input.len())
            }
            CodecState::Zstd(zstd) => compress_zstd(zstd, input, output),
            CodecState::Lz4 => lz4::encode(input, output),
            CodecState::Gzip(deflater) => deflate(deflater, input, output),
        }
    }

    /// The same for one byte each of many numbers.
    pub fn compress_plane(&mut self, input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
        if !self.is_hasty {
            return self.compress(input, output);
        }
        let zstd = match &mut self.for_planes {
            Some(zstd) => zstd,
            none => none.insert(zstd_for_planes().map_err(|error| Error::new(Codec::Zstd, error))?),
        };
        compress_zstd(zstd, input, output)
    }

    /// Spares the codec what it would spend much on and gain nothing from.
    fn try_shortcut(&mut self, input: &[u8], output: &mut [u8]) -> Result<Option<usize>, Error> {
        let Some(quick) = &mut self.quick else { return Ok(None) };
        let is_gzip = matches!(self.state, CodecState::Gzip(_));
        match survey::nature(input) {
            Nature::Ordinary => Ok(None),
            Nature::Zeros if is_gzip => deflate(&mut deflater(1), input, output).map(Some),
            Nature::Zeros => compress_zstd(quick, input, output).map(Some),
            // Bytes that look random may still repeat.
            Nature::Noise => match compress_zstd(quick, input, output)? {
                bytes if bytes < input.len() - input.len() / WORTHWHILE_SAVING_DIVISOR => Ok(None),
                _ if is_gzip => deflate(&mut deflater(0), input, output).map(Some),
                bytes => Ok(Some(bytes)),
            },
        }
    }
}

/// A plane has runs, but its short repeats are chance. So this hardly looks for any, and counts bytes.
fn zstd_for_planes() -> std::io::Result<Zstd> {
    let mut zstd = Zstd::new(1)?;
    zstd.set_parameter(CParameter::TargetLength(8))?;
    zstd.set_parameter(CParameter::MinMatch(7))?;
    zstd.set_parameter(CParameter::HashLog(12))?;
    zstd.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable))?;
    Ok(zstd)
}

fn compress_zstd(zstd: &mut Zstd, input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    zstd.compress_to_buffer(input, output).map_err(|error| Error::new(Codec::Zstd, error))
}

fn deflater(level: u32) -> Compress {
    Compress::new(Compression::new(level), false)
}

fn deflate(deflater: &mut Compress, input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    // A sync flush ends on a byte and leaves the stream open, so pieces can be joined.
    deflater.reset();
    deflater
        .compress(input, output, FlushCompress::Sync)
        .map_err(|error| Error::new(Codec::Gzip, error))?;
    if deflater.total_in() != input.len() as u64 || deflater.total_out() == output.len() as u64 {
        return Err(Error::new(Codec::Gzip, "the frame outgrew its bound"));
    }
    Ok(deflater.total_out() as usize)
}

#[derive(Default)]
pub struct Decompressor {
    zstd: Option<zstd::bulk::Decompressor<'static>>,
    inflate: Option<Decompress>,
}

impl Decompressor {
    /// `frame` must fill `output` exactly.
    pub fn decompress(
        &mut self,
        codec: Codec,
        frame: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        let decoded = match codec {
            Codec::None => {
                if frame.len() == output.len() {
                    output.copy_from_slice(frame);
                }
                frame.len()
            }
            Codec::Zstd => {
                let zstd = self.zstd.get_or_insert_default();
                zstd.decompress_to_buffer(frame, output).map_err(|e| Error::new(codec, e))?
            }
            Codec::Lz4 => lz4::decode(frame, output)?,
            Codec::Gzip => {
                let inflate = self.inflate.get_or_insert_with(|| Decompress::new(false));
                inflate.reset(false);
                inflate
                    .decompress(frame, output, FlushDecompress::Sync)
                    .map_err(|e| Error::new(codec, e))?;
                if inflate.total_in() != frame.len() as u64 {
                    return Err(Error::new(codec, "the frame holds more than expected"));
                }
                inflate.total_out() as usize
            }
        };
        if decoded != output.len() {
            let problem = format!("the frame holds {decoded} bytes instead of {}", output.len());
            return Err(Error::new(codec, problem));
        }
        Ok(())
    }
}
