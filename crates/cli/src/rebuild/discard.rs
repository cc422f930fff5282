//! A sink that keeps nothing, for reading a tree only to check it.

use blockio::{Buffer, Crc};
use store::Result;
use store::sink::{Contents, Packer, Piece, Sink, Written};

pub struct Discard;

#[derive(Default)]
struct Scratch(Buffer);

impl Sink for Discard {
    fn packer(&self) -> Result<Box<dyn Packer + '_>> {
        Ok(Box::new(Scratch::default()))
    }

    fn commit(self: Box<Self>, _: Contents) -> Result<Written> {
        Ok(Written::default())
    }
}

impl Packer for Scratch {
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]> {
        Ok(self.0.reset_to(piece.bytes))
    }

    fn keep(&mut self, _: &Piece, _: Crc) -> Result<Option<u32>> {
        Ok(None)
    }
}
