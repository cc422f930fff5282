//! The columns of a table or an index, as far as they decide where a value lies.

use postgres::internal::{TupleKind, is_short_varlena, varlena_bytes};

use crate::error::Malformed;
use crate::strands::{StrandReader, Strands};
use crate::values::{ValueKind, word_at};

/// More than a table can have attributes.
pub const FIELDS_MAX: usize = 2048;
/// In place of a width.
pub const VARLENA: u8 = 0;

/// An attribute, or a part of one that is wider than a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// Counted from 0.
    pub attribute: u16,
    /// 1, 2, 4 or 8.
    pub alignment: u8,
    /// The same, or [`VARLENA`].
    pub width: u8,
}

/// Only a hint: what does not fit it is stored as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowLayout {
    pub kind: TupleKind,
    pub fields: Vec<Field>,
}

impl Field {
    pub fn kind(self) -> ValueKind {
        if self.width == VARLENA { ValueKind::Varlena } else { ValueKind::Number(self.width) }
    }

    #[inline(always)]
    pub fn align(self, at: usize) -> usize {
        let mask = usize::from(self.alignment) - 1;
        (at + mask) & !mask
    }

    /// The start and the length of its value, if one lies between `at` and `end`, after zeros.
    #[inline(always)]
    pub fn locate(self, row: &[u8], at: usize, end: usize) -> Option<(usize, usize)> {
        let is_varlena = self.width == VARLENA;
        let word = word_at(row, at);
        if is_varlena && is_short_varlena(word as u8) {
            return varlena_bytes(word as u32).filter(|bytes| at + bytes <= end).map(|it| (at, it));
        }
        let start = self.align(at);
        let bytes = match is_varlena {
            true => Some(word_at(row, start) as u32)
                .filter(|header| !is_short_varlena(*header as u8))
                .and_then(varlena_bytes)?,
            false => self.width.into(),
        };
        (word.trailing_zeros() as usize >= 8 * (start - at) && start + bytes <= end)
            .then_some((start, bytes))
    }
}

impl RowLayout {
    pub fn write(&self, strands: &mut Strands) {
        strands.number((self.kind == TupleKind::Index).into());
        let bytes = self.fields.iter().flat_map(|field| {
            let [low, high] = field.attribute.to_le_bytes();
            [low, high, field.alignment, field.width]
        });
        strands.text(&Vec::from_iter(bytes));
    }

    pub fn read(reader: &mut StrandReader<'_>) -> Result<Self, Malformed> {
        let kind = [TupleKind::Heap, TupleKind::Index][reader.count(1)?];
        let (fields, rest) = reader.strand()?.as_chunks();
        let field = |&[low, high, alignment, width]: &[u8; 4]| {
            let is_size = |size| [1, 2, 4, 8].contains(&size);
            (is_size(alignment) && (width == VARLENA || is_size(width))).then_some(Field {
                attribute: u16::from_le_bytes([low, high]),
                alignment,
                width,
            })
        };
        if !rest.is_empty() || fields.len() > FIELDS_MAX {
            return Err(Malformed);
        }
        Ok(Self { kind, fields: fields.iter().map(field).collect::<Option<_>>().ok_or(Malformed)? })
    }
}
