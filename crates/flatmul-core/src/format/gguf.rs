//! GGUF's blocks, each of which holds some codes with their scales.

use super::table::entry;
use super::{Encoding, Matrix, bits};
use crate::declare;

declare! {
    /// Some bits of each code. They lie side by side in a byte, for elements `apart` from each other.
    #[derive(Clone, Copy, Default)]
    struct Field {
        start: usize,
        width: usize,
        apart: usize,
    }

    /// Where a block has its scales and biases.
    #[derive(Clone, Copy, Default)]
    enum Sides {
        /// As they are, from the first byte on.
        #[default]
        Plain,
        /// Two f16, and then eight scales and eight negated biases of six bits.
        SixBits,
        /// Sixteen i8 and an f16, at the end.
        Last,
    }

    #[derive(Clone, Copy, Default)]
    pub struct Block {
        pub elements: usize,
        pub bytes: usize,
        /// The lowest bits of a code come first.
        fields: [Field; 2],
        sides: Sides,
    }
}

impl Encoding {
    /// For a format that comes in blocks.
    pub fn block(self) -> Block {
        entry(self.format).block.expect("the container is of blocks")
    }
}

impl Block {
    pub fn named(name: &str) -> Option<Self> {
        let (elements, bytes, low, high, sides) = match name {
            "q4_0" => (32, 18, [2, 4, 16], [0, 0, 1], Sides::Plain),
            "q4_1" => (32, 20, [4, 4, 16], [0, 0, 1], Sides::Plain),
            "q5_0" => (32, 22, [6, 4, 16], [2, 1, 1], Sides::Plain),
            "q8_0" => (32, 34, [2, 8, 1], [0, 0, 1], Sides::Plain),
            "mxfp4" => (32, 17, [1, 4, 16], [0, 0, 1], Sides::Plain),
            "q4_k" => (256, 144, [16, 4, 32], [0, 0, 1], Sides::SixBits),
            "q5_k" => (256, 176, [48, 4, 32], [16, 1, 32], Sides::SixBits),
            "q6_k" => (256, 210, [0, 4, 64], [128, 2, 32], Sides::Last),
            _ => return None,
        };
        let fields = [low, high].map(|[start, width, apart]| Field { start, width, apart });
        Some(Self { elements, bytes, fields, sides })
    }

    /// Calls `work` with each run of codes that has a field in neighbouring bytes: the first element, the first byte
    /// and the length, and then the field's mask, its shift in a byte and its shift in a code.
    fn runs(&self, mut work: impl FnMut([usize; 3], u8, [usize; 2])) {
        for (field, in_code) in
            self.fields.iter().zip([0, self.fields[0].width]).filter(|(field, _)| field.width > 0)
        {
            let Field { start, width, apart } = *field;
            let (length, sharers) = (if width == 8 { self.elements } else { apart }, 8 / width);
            for run in 0..self.elements / length {
                let mask = u8::MAX >> (8 - width);
                work(
                    [run * length, start + run / sharers * length, length],
                    mask,
                    [run % sharers * width, in_code],
                );
            }
        }
    }

    /// Only codes of eight bits are two's complement.
    fn flip(&self) -> u8 {
        if self.fields[0].width == 8 { 0x80 } else { 0 }
    }

    pub(super) fn read(
        &self,
        encoding: Encoding,
        rows: usize,
        columns: usize,
        blocks: &[u8],
    ) -> Matrix<'static> {
        let [length, side, _] = encoding.row_bytes(self.elements);
        let mut planes = encoding.plane_bytes(rows, columns).map(Vec::with_capacity);
        for block in blocks.chunks(self.bytes) {
            let (mut codes, mut packed) = ([self.flip(); 256], [0; 256]);
            self.runs(|[element, byte, count], mask, [in_byte, in_code]| {
                for (code, byte) in codes[element..][..count].iter_mut().zip(&block[byte..]) {
                    *code ^= (byte >> in_byte & mask) << in_code;
                }
            });
            bits::pack(encoding.bits(), &codes[..self.elements], &mut packed);
            planes[0].extend(&packed[..length]);
            for (which, plane) in planes[1..].iter_mut().enumerate().take(encoding.side_planes()) {
                let mut nest = |factor: [u8; 2], values: &[u8]| {
                    values.chunks(values.len() / 2).for_each(|half| plane.extend(factor.iter().chain(half)))
                };
                match self.sides {
                    Sides::SixBits => {
                        let (low, rest) = (&block[4 + 4 * which..], &block[12..]);
                        let value = |j: usize| match j {
                            ..4 => low[j] & 63,
                            _ => rest[j - 4] >> (4 * which) & 15 | low[j - 4] >> 6 << 4,
                        };
                        let factor = [block[2 * which], block[2 * which + 1] ^ (which as u8) << 7];
                        nest(factor, &std::array::from_fn::<_, 8, _>(value))
                    }
                    Sides::Last => nest([block[208], block[209]], &block[192..208]),
                    Sides::Plain => plane.extend(&block[which * side..][..side]),
                }
            }
        }
        Matrix::new(encoding, rows, columns, planes.map(Into::into)).expect("the blocks fit the shape")
    }

    /// Undoes [`Self::read`].
    pub(super) fn write(&self, matrix: &Matrix<'_>) -> Vec<u8> {
        let (encoding, planes) = (matrix.encoding(), matrix.planes());
        let [length, side, _] = encoding.row_bytes(self.elements);
        let mut blocks = vec![0; encoding.stored_bytes(matrix.rows(), matrix.columns())];
        for (index, block) in blocks.chunks_mut(self.bytes).enumerate() {
            let mut codes = [0; 256];
            bits::unpack(encoding.bits(), &planes[0][index * length..], &mut codes[..self.elements]);
            self.runs(|[element, byte, count], mask, [in_byte, in_code]| {
                for (code, byte) in codes[element..][..count].iter().zip(&mut block[byte..]) {
                    *byte |= ((code ^ self.flip()) >> in_code & mask) << in_byte;
                }
            });
            for (which, plane) in planes[1..].iter().enumerate().take(encoding.side_planes()) {
                let own = &plane[index * side..][..side];
                let halves = own.split_at(side / 2);
                match self.sides {
                    Sides::SixBits => {
                        block[2 * which..][..2].copy_from_slice(&[own[0], own[1] ^ (which as u8) << 7]);
                        for (j, (low, high)) in halves.0[2..].iter().zip(&halves.1[2..]).enumerate() {
                            block[4 + 4 * which + j] = low & 63 | high >> 4 << 6;
                            block[12 + j] |= (high & 15) << (4 * which);
                        }
                    }
                    Sides::Last => {
                        block[192..].copy_from_slice(&[&halves.0[2..], &halves.1[2..], &own[..2]].concat())
                    }
                    Sides::Plain => block[which * side..][..side].copy_from_slice(own),
                }
            }
        }
        blocks
    }
}
