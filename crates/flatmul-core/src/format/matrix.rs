//! A weight matrix in its stored layout: separate planes of codes, scales and biases, row by row.

use std::borrow::Cow;

use super::{Code, Encoding, Format, affine, bits};
use crate::dtype::{narrow, round, widen};
use crate::{DType, Result, ensure};

/// The most elements in a group, in any format.
const MAX_GROUP: usize = 128;

/// `rows` by `columns` weights, with groups along a row. The planes may have any alignment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Matrix<'a> {
    encoding: Encoding,
    rows: usize,
    columns: usize,
    planes: [Cow<'a, [u8]>; 3],
}

impl<'a> Matrix<'a> {
    /// A matrix of the given codes, scales and biases. A plane that the encoding lacks is empty.
    pub fn new(encoding: Encoding, rows: usize, columns: usize, planes: [Cow<'a, [u8]>; 3]) -> Result<Self> {
        encoding.check_shape(rows, columns)?;
        let wanted = encoding.row_bytes(columns).map(|bytes| bytes * rows);
        let given = planes.each_ref().map(|plane| plane.len());
        ensure!(
            given == wanted,
            Shape,
            "{rows} rows of {columns} in {encoding} take {wanted:?} bytes of codes, scales and biases, not {given:?}"
        );
        Ok(Self { encoding, rows, columns, planes })
    }

    /// A matrix of zero bytes, for [`Self::row_mut`] to fill. The shape must fit the encoding.
    pub fn zeroed(encoding: Encoding, rows: usize, columns: usize) -> Matrix<'static> {
        let planes = encoding.row_bytes(columns).map(|bytes| Cow::Owned(vec![0; bytes * rows]));
        Matrix { encoding, rows, columns, planes }
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// All codes, all scales and all biases.
    pub fn planes(&self) -> [&[u8]; 3] {
        self.planes.each_ref().map(|plane| &**plane)
    }

    /// One row's codes, scales and biases.
    #[inline]
    pub fn row(&self, row: usize) -> [&[u8]; 3] {
        let bytes = self.encoding.row_bytes(self.columns);
        std::array::from_fn(|i| &self.planes[i][row * bytes[i]..][..bytes[i]])
    }

    /// One row's codes, scales and biases, for writing.
    pub fn row_mut(&mut self, row: usize) -> [&mut [u8]; 3] {
        let mut bytes = self.encoding.row_bytes(self.columns).into_iter();
        self.planes.each_mut().map(|plane| {
            let bytes = bytes.next().unwrap_or(0);
            &mut plane.to_mut()[row * bytes..][..bytes]
        })
    }

    /// Writes `decode(code, scale, bias)` for each element of a row. A dense element has scale 1 and bias 0.
    pub fn decode_row<T>(&self, row: usize, out: &mut [T], decode: impl Fn(f32, f32, f32) -> T) {
        let [codes, scales, biases] = self.row(row);
        let (out, group, dtype) = (&mut out[..self.columns], self.encoding.group, self.encoding.dtype());
        match self.encoding.code {
            Code::Float(_) => {
                let mut values = [0.0; MAX_GROUP];
                for (out, bytes) in out.chunks_mut(MAX_GROUP).zip(codes.chunks(MAX_GROUP * dtype.size())) {
                    widen(dtype, bytes, &mut values[..out.len()]);
                    out.iter_mut().zip(values).for_each(|(out, value)| *out = decode(value, 1.0, -0.0));
                }
            }
            Code::Unsigned(bits) => {
                let (mut levels, mut scale, mut bias) = ([0; MAX_GROUP], [0.0], [0.0]);
                for (i, out) in out.chunks_mut(group).enumerate() {
                    bits::unpack(
                        bits as usize,
                        &codes[i * group * bits as usize / 8..],
                        &mut levels[..group],
                    );
                    widen(dtype, &scales[i * dtype.size()..], &mut scale);
                    widen(dtype, &biases[i * dtype.size()..], &mut bias);
                    out.iter_mut()
                        .zip(levels)
                        .for_each(|(out, q)| *out = decode(q.into(), scale[0], bias[0]));
                }
            }
        }
    }

    /// The dense matrix that MLX's `dequantize` gives: the product and the sum are each rounded to its type.
    pub fn dequantize(&self) -> Result<Matrix<'static>> {
        let dtype = self.encoding.dtype();
        let mut dense = Matrix::zeroed(Encoding::new(Format::dense(dtype)?, dtype), self.rows, self.columns);
        let mut values = vec![0.0; self.columns];
        for row in 0..self.rows {
            self.decode_row(row, &mut values, |code, scale, bias| round(dtype, code * scale) + bias);
            narrow(dtype, &values, dense.row_mut(row)[0]);
        }
        Ok(dense)
    }

    /// This dense matrix in `format`. Scales take the matrix's own type.
    pub fn quantize(&self, format: Format) -> Result<Matrix<'static>> {
        let Code::Float(dtype) = self.encoding.code else {
            return Err(crate::error!(Argument, "these weights are already quantized, to {}", self.encoding));
        };
        let encoding = Encoding::new(format, dtype);
        encoding.check_shape(self.rows, self.columns)?;
        let mut quantized = Matrix::zeroed(encoding, self.rows, self.columns);
        let (mut values, mut levels) = (vec![0.0; self.columns], vec![0; self.columns]);
        for row in 0..self.rows {
            widen(dtype, self.row(row)[0], &mut values);
            encode_row(encoding, dtype, &values, &mut levels, quantized.row_mut(row));
        }
        Ok(quantized)
    }
}

fn encode_row(encoding: Encoding, dtype: DType, values: &[f32], levels: &mut [u8], planes: [&mut [u8]; 3]) {
    let [codes, scales, biases] = planes;
    match encoding.code {
        Code::Float(target) => narrow(target, values, codes),
        Code::Unsigned(bits) => {
            let groups = values.chunks(encoding.group).zip(levels.chunks_mut(encoding.group));
            for (i, (values, levels)) in groups.enumerate() {
                let (scale, bias) = affine::quantize_group(values, bits as usize, levels);
                narrow(dtype, &[scale], &mut scales[i * dtype.size()..]);
                narrow(dtype, &[bias], &mut biases[i * dtype.size()..]);
            }
            bits::pack(bits as usize, levels, codes);
        }
    }
}
