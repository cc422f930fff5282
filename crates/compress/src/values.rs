//! Coding a row of values of one kind, such as a column of a table.
//!
//! A filter gathers them in a [`ValueBuffer`]. A [`Coding`] turns that into strands, and any coding
//! gives any values back exactly, so choosing one is only a matter of size.

mod buffer;
mod decimals;
mod dictionary;
mod numbers;
#[cfg(test)]
mod tests;
mod texts;

use bytemuck::cast_slice;

pub use self::buffer::{CHUNK_BYTES, ValueBuffer, ValueKind, copy, word_at};
use self::decimals::DecimalScale;
use self::dictionary::DictionaryTable;
use self::numbers::{Integer, NumberRoom};
use crate::Error;
use crate::codec::Compressor;
use crate::error::Malformed;
use crate::strands::{StrandReader, Strands};

/// What a trial looks at, if there is that much.
const TRIAL_VALUES: usize = 4096;
const TRIAL_BYTES: usize = 64 << 10;
/// Fewer values are not worth a trial.
const TRIAL_VALUES_MIN: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Coding {
    /// Numbers in byte planes, and anything else as it is.
    #[default]
    Direct,
    /// Each distinct value once, and a number for each use.
    Dictionary,
    /// Floats as the decimal numbers that people typed.
    Decimal,
    /// Texts without the start that they share with the one before.
    Prefixes,
    /// Short values as rows of 16-bit numbers, which is what a `numeric` is.
    Digits,
}

/// The room that coding needs, in both directions.
#[derive(Default)]
pub struct ValueCoder {
    rooms: [NumberRoom; 2],
    codes: Vec<i16>,
    texts: ValueBuffer,
    table: DictionaryTable,
}

impl ValueCoder {
    pub fn encode(&mut self, buffer: &ValueBuffer, coding: Coding, strands: &mut Strands) {
        self.encode_bytes(buffer.kind(), buffer.bytes(), coding, strands);
    }

    /// Returns the coding that it used, which is [`Coding::Direct`] for values that `coding` does not suit.
    fn encode_bytes(
        &mut self,
        kind: ValueKind,
        bytes: &[u8],
        coding: Coding,
        strands: &mut Strands,
    ) -> Coding {
        strands.count(bytes.len());
        match kind {
            _ if bytes.is_empty() => Coding::Direct,
            ValueKind::Number(1) => self.encode_numbers::<i8>(cast_slice(bytes), coding, strands),
            ValueKind::Number(2) => self.encode_numbers::<i16>(cast_slice(bytes), coding, strands),
            ValueKind::Number(4) => self.encode_numbers::<i32>(cast_slice(bytes), coding, strands),
            ValueKind::Number(_) => self.encode_numbers::<i64>(cast_slice(bytes), coding, strands),
            ValueKind::Varlena => self.encode_texts(bytes, coding, strands),
            ValueKind::Bytes => self.encode_texts(bytes, Coding::Direct, strands),
        }
    }

    fn encode_numbers<T: Integer>(
        &mut self,
        values: &[T],
        coding: Coding,
        strands: &mut Strands,
    ) -> Coding {
        let [own, room] = &mut self.rooms;
        match coding {
            _ if numbers::is_constant(values) => {}
            Coding::Dictionary
                if let Some(entries) = self.table.of_numbers(values, own.of(values.len())) =>
            {
                coding.announce(strands).count(entries.len());
                numbers::encode(&entries, room, strands);
                numbers::encode(own.of::<i16>(values.len()), room, strands);
                return coding;
            }
            Coding::Decimal if let Some(scale) = DecimalScale::fit(values) => {
                scale.encode(values, [own, room], coding.announce(strands));
                return coding;
            }
            _ => {}
        }
        numbers::encode(values, room, Coding::Direct.announce(strands));
        Coding::Direct
    }

    fn encode_texts(&mut self, bytes: &[u8], coding: Coding, strands: &mut Strands) -> Coding {
        let Self { rooms: [room, _], codes, texts, table } = self;
        match coding {
            Coding::Dictionary if table.of_texts(bytes, texts, codes) => {
                coding.announce(strands).text(texts.bytes());
                strands.count(codes.len());
                numbers::encode(codes, room, strands);
            }
            Coding::Prefixes => {
                texts::encode_prefixes(bytes, texts, codes, room, coding.announce(strands))
            }
            Coding::Digits if texts::are_digits(bytes) => {
                texts::encode_digits(bytes, codes, room, coding.announce(strands))
            }
            _ => {
                Coding::Direct.announce(strands).text(bytes);
                return Coding::Direct;
            }
        }
        coding
    }

    /// Fills `buffer`, and takes its bytes from `allowance`.
    pub fn decode(
        &mut self,
        reader: &mut StrandReader<'_>,
        allowance: &mut usize,
        buffer: &mut ValueBuffer,
    ) -> Result<(), Malformed> {
        let bytes = reader.count(*allowance)?;
        *allowance -= bytes;
        buffer.clear();
        if bytes == 0 {
            return Ok(());
        }
        let coding = Coding::from_repr(reader.count(u8::MAX.into())? as u8).ok_or(Malformed)?;
        let room = &mut self.rooms[0];
        match (buffer.kind(), coding) {
            (ValueKind::Number(1), _) => {
                decode_numbers::<i8>(reader, coding, room, buffer.grow(bytes))
            }
            (ValueKind::Number(2), _) => {
                decode_numbers::<i16>(reader, coding, room, buffer.grow(bytes))
            }
            (ValueKind::Number(4), _) => {
                decode_numbers::<i32>(reader, coding, room, buffer.grow(bytes))
            }
            (ValueKind::Number(_), _) => {
                decode_numbers::<i64>(reader, coding, room, buffer.grow(bytes))
            }
            (_, Coding::Direct) => {
                let strand = Some(reader.strand()?).filter(|it| it.len() == bytes);
                strand.map(|it| buffer.push_bytes(it)).ok_or(Malformed)
            }
            (_, Coding::Dictionary) => {
                let (entries, codes) = (reader.strand()?, room.of(reader.count(bytes)?));
                numbers::decode(reader, codes)?;
                dictionary::look_up_texts(entries, codes, bytes, buffer)
            }
            (_, Coding::Prefixes) => texts::decode_prefixes(reader, bytes, room, buffer),
            (_, Coding::Digits) => texts::decode_digits(reader, bytes, room, buffer),
            (_, Coding::Decimal) => Err(Malformed),
        }
    }

    /// The coding that leaves least of the first values, after the codec.
    pub fn choose(
        &mut self,
        buffer: &ValueBuffer,
        compressor: &mut Compressor,
    ) -> Result<Coding, Error> {
        let (kind, all) = (buffer.kind(), buffer.bytes());
        let (count, bytes, rivals) = match kind {
            ValueKind::Number(1) | ValueKind::Bytes => return Ok(Coding::Direct),
            ValueKind::Number(width) => {
                let count = (all.len() / usize::from(width)).min(TRIAL_VALUES);
                (count, count * usize::from(width), &[Coding::Dictionary, Coding::Decimal][..])
            }
            ValueKind::Varlena => {
                let ends = texts::each(all).take(TRIAL_VALUES).map(|text| text.end);
                let last = ends.take_while(|end| *end <= TRIAL_BYTES).enumerate().last();
                let (count, bytes) = last.unwrap_or_default();
                (count, bytes, &[Coding::Dictionary, Coding::Prefixes, Coding::Digits][..])
            }
        };
        if count < TRIAL_VALUES_MIN {
            return Ok(Coding::Direct);
        }
        // Nothing beats a byte for each of a few texts.
        let is_few = |coder: &mut Self| {
            coder.table.of_texts(&all[..bytes], &mut coder.texts, &mut coder.codes)
                && texts::each(coder.texts.bytes()).count() <= count / 16
        };
        if kind == ValueKind::Varlena && is_few(self) {
            return Ok(Coding::Dictionary);
        }
        let (mut strands, mut room) = (Strands::default(), Vec::new());
        let mut best = (Coding::Direct, f64::MAX);
        for coding in [Coding::Direct].iter().chain(rivals) {
            strands.clear();
            // Texts may repeat only after many others.
            let is_whole = (kind, *coding) == (ValueKind::Varlena, Coding::Dictionary);
            let sample = if is_whole { all } else { &all[..bytes] };
            if self.encode_bytes(kind, sample, *coding, &mut strands) == *coding {
                let stored = strands.stored_bytes(compressor, &mut room)?;
                let cost = stored as f64 / sample.len() as f64 * coding.handicap();
                best = if cost < best.1 { (*coding, cost) } else { best };
            }
        }
        Ok(best.0)
    }
}

fn decode_numbers<T: Integer>(
    reader: &mut StrandReader<'_>,
    coding: Coding,
    room: &mut NumberRoom,
    bytes: &mut [u8],
) -> Result<(), Malformed> {
    let values = bytemuck::try_cast_slice_mut::<_, T>(bytes).map_err(|_| Malformed)?;
    match coding {
        Coding::Direct => numbers::decode(reader, values),
        Coding::Decimal => decimals::decode(reader, room, values),
        Coding::Dictionary => {
            let (mut entries, codes) =
                (vec![T::zero(); reader.count(values.len())?], room.of(values.len()));
            numbers::decode(reader, &mut entries)?;
            numbers::decode(reader, codes)?;
            dictionary::look_up_numbers(&entries, codes, values)
        }
        Coding::Prefixes | Coding::Digits => Err(Malformed),
    }
}

impl Coding {
    fn announce(self, strands: &mut Strands) -> &mut Strands {
        strands.number(self as u64);
        strands
    }

    /// For the time that it takes.
    fn handicap(self) -> f64 {
        match self {
            Self::Direct => 1.0,
            Self::Dictionary | Self::Decimal | Self::Digits => 1.03,
            Self::Prefixes => 1.06,
        }
    }
}
