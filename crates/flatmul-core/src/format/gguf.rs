//! GGUF's blocks, each of which holds some codes with their scales.

use super::table::entry;
use super::{CHUNK, Encoding, Matrix, Scale, bits};
use crate::declare;

declare! {
    /// Some bits of each of a block's integers. They lie side by side in a byte, for integers `apart` from each other.
    #[derive(Clone, Copy, Default)]
    struct Field {
        start: usize,
        width: usize,
        apart: usize,
    }

    /// How a block holds its scales and biases.
    #[derive(Clone, Copy, Default, PartialEq)]
    enum Sides {
        /// As they are, once for the whole block.
        #[default]
        Plain,
        /// An f16 for each, and eight scales and eight negated biases of six bits from byte 4 on.
        SixBits,
        /// An f16 for each, and in `numbers` the groups' scales and then their negated biases.
        InFields,
    }

    #[derive(Clone, Copy, Default)]
    pub struct Block {
        pub elements: usize,
        pub bytes: usize,
        /// The lowest bits of a code come first.
        fields: [Field; 2],
        sides: Sides,
        /// The byte at which the block's own scale starts. Any bias follows it.
        lead: usize,
        numbers: [Field; 2],
        /// What is taken from each of the `numbers`.
        less: u32,
    }
}

impl Field {
    /// The byte that has this field of integer number `index`, its shift there, and its mask.
    fn place(self, index: usize) -> (usize, usize, u8) {
        let bit = index / self.apart * self.width;
        (self.start + bit / 8 * self.apart + index % self.apart, bit % 8, ((1u32 << self.width) - 1) as u8)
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
        const NONE: [usize; 3] = [0, 0, 1];
        let plain = |lead| (Sides::Plain, lead, [NONE; 2], 0);
        let six_bits = (Sides::SixBits, 0, [NONE; 2], 0);
        let in_fields = |lead, numbers, less| (Sides::InFields, lead, numbers, less);
        let (elements, bytes, fields, (sides, lead, numbers, less)) = match name {
            "q1_0" => (128, 18, [[2, 1, 1], NONE], plain(0)),
            "q2_0" => (64, 18, [[2, 2, 1], NONE], plain(0)),
            "pq2_0" => (128, 34, [[2, 2, 1], NONE], plain(0)),
            "tq2_0" => (256, 66, [[0, 2, 32], NONE], plain(64)),
            "q4_0" | "iq4_nl" => (32, 18, [[2, 4, 16], NONE], plain(0)),
            "q4_1" => (32, 20, [[4, 4, 16], NONE], plain(0)),
            "q5_0" => (32, 22, [[6, 4, 16], [2, 1, 1]], plain(0)),
            "q5_1" => (32, 24, [[8, 4, 16], [4, 1, 1]], plain(0)),
            "q8_0" => (32, 34, [[2, 8, 1], NONE], plain(0)),
            "mxfp4" => (32, 17, [[1, 4, 16], NONE], plain(0)),
            "q2_k" => (256, 84, [[16, 2, 32], NONE], in_fields(80, [[0, 4, 16], NONE], 0)),
            "q3_k" => (256, 110, [[32, 2, 32], [0, 1, 32]], in_fields(108, [[96, 4, 8], [104, 2, 4]], 32)),
            "q4_k" => (256, 144, [[16, 4, 32], NONE], six_bits),
            "q5_k" => (256, 176, [[48, 4, 32], [16, 1, 32]], six_bits),
            "q6_k" => (256, 210, [[0, 4, 64], [128, 2, 32]], in_fields(208, [[192, 8, 1], NONE], 0)),
            "iq4_xs" => (256, 136, [[8, 4, 16], NONE], in_fields(0, [[4, 4, 1], [2, 2, 1]], 32)),
            _ => return None,
        };
        let [fields, numbers] =
            [fields, numbers].map(|two| two.map(|[start, width, apart]| Field { start, width, apart }));
        Some(Self { elements, bytes, fields, sides, lead, numbers, less })
    }

    /// Only the size of a block, whose fields are not of this kind.
    pub(super) fn sized(elements: usize, bytes: usize) -> Self {
        Self { elements, bytes, ..Self::default() }
    }

    /// The integers of a block's nested scales (0) or biases (1).
    fn read_numbers(&self, block: &[u8], which: usize, numbers: &mut [u8]) {
        let first = which * numbers.len();
        for (j, number) in numbers.iter_mut().enumerate() {
            *number = match (self.sides, j) {
                (Sides::SixBits, ..4) => block[4 + 4 * which + j] & 63,
                (Sides::SixBits, _) => block[8 + j] >> (4 * which) & 15 | block[4 * which + j] >> 6 << 4,
                _ => {
                    let [low, high] = self.numbers.map(|field| {
                        let (byte, shift, mask) = field.place(first + j);
                        u32::from(block[byte] >> shift & mask)
                    });
                    (low | high << self.numbers[0].width).wrapping_sub(self.less) as u8
                }
            };
        }
    }

    /// Undoes [`Self::read_numbers`], into bits that are zero.
    fn write_numbers(&self, block: &mut [u8], which: usize, numbers: &[u8]) {
        for (j, &number) in numbers.iter().enumerate() {
            match (self.sides, j) {
                (Sides::SixBits, ..4) => block[4 + 4 * which + j] |= number & 63,
                (Sides::SixBits, _) => {
                    block[8 + j] |= (number & 15) << (4 * which);
                    block[4 * which + j] |= number >> 4 << 6;
                }
                _ => {
                    let whole = u32::from(number) + self.less;
                    for (field, bits) in self.numbers.iter().zip([whole, whole >> self.numbers[0].width]) {
                        let (byte, shift, mask) = field.place(which * numbers.len() + j);
                        block[byte] |= (bits as u8 & mask) << shift;
                    }
                }
            }
        }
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
        let kind = encoding.scale.expect("blocks have scales");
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
                let lead = &block[self.lead + 2 * which..];
                if self.sides == Sides::Plain {
                    (0..side / kind.size()).for_each(|_| plane.extend(&lead[..kind.size()]));
                    continue;
                }
                let numbers = &mut [0; 16][..self.elements / encoding.group];
                self.read_numbers(block, which, numbers);
                // The sign of the biases moves to their factor.
                nest(kind, [lead[0], lead[1] ^ (which as u8) << 7], numbers, plane);
            }
        }
        Matrix::new(encoding, rows, columns, planes.map(Into::into)).expect("the blocks fit the shape")
    }

    /// Undoes [`Self::read`].
    pub(super) fn write(&self, matrix: &Matrix<'_>) -> Vec<u8> {
        let (encoding, planes) = (matrix.encoding(), matrix.planes());
        let [length, side, _] = encoding.row_bytes(self.elements);
        let kind = encoding.scale.expect("blocks have scales");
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
                let lead = &mut block[self.lead + 2 * which..];
                if self.sides == Sides::Plain {
                    lead[..kind.size()].copy_from_slice(&own[..kind.size()]);
                    continue;
                }
                lead[..2].copy_from_slice(&[own[0], own[1] ^ (which as u8) << 7]);
                let numbers = &mut [0; 16][..self.elements / encoding.group];
                for (numbers, chunk) in numbers.chunks_mut(CHUNK / encoding.group).zip(own.chunks(side / 2)) {
                    match kind {
                        Scale::Nibbles => bits::unpack(4, &chunk[2..], numbers),
                        _ => numbers.copy_from_slice(&chunk[2..]),
                    }
                }
                self.write_numbers(block, which, numbers);
            }
        }
        blocks
    }
}

/// Adds the nested scales of a block of two chunks to a plane.
pub(super) fn nest(kind: Scale, factor: [u8; 2], numbers: &[u8], plane: &mut Vec<u8>) {
    for chunk in numbers.chunks(numbers.len() / 2) {
        plane.extend(factor);
        match kind {
            Scale::Nibbles => plane.extend(chunk.chunks(2).map(|pair| pair[0] | pair[1] << 4)),
            _ => plane.extend(chunk),
        }
    }
}
