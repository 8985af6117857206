
// Reads stored weights of any format in any container, by their place in the matrix `[N, K]`.

struct Field { FIELDS_OF_Field; };
struct Block { FIELDS_OF_Block; };

DEVICE u32 load_bytes(u64 address, int size) {
  return size == 1 ? load_global<1>(address) : size == 2 ? load_global<2>(address) : load_global<4>(address);
}

DEVICE void store_bytes(u64 address, int size, u32 bits) {
  store_global<1>(size == 1, address, bits), store_global<2>(size == 2, address, bits);
  store_global<4>(size == 4, address, bits);
}

struct Stored {
  FIELDS_OF_Stored;

  DEVICE bool has_k_first() const { return container == TRANSPOSED || container == BY_COLUMNS; }
  DEVICE int scale_size() const { return scale == FLOATS ? size_of(floats) : 1; }

  // Its address. Blocks have no alignment.
  DEVICE u64 block_of(u32 row, u32 column) const {
    return codes + (u64(row) * (columns / u32(block.elements)) + column / u32(block.elements)) * block.bytes;
  }

  // An element's bits. An integer has its zero in the middle, not two's complement.
  DEVICE u32 code_at(u32 row, u32 column) const {
    if (container == BLOCKS) {
      const u32 index = column % u32(block.elements);
      u32 code = bits == 8 ? 0x80 : 0;
      UNROLL for (int i = 0; i < 2; i++) {
        const u32 width = block.fields[i].width, apart = block.fields[i].apart, run = index / apart;
        if (width == 0) continue;
        const u32 byte = load_global<1>(block_of(row, column) + block.fields[i].start + run * width / 8 * apart + index % apart);
        code ^= (byte >> run * width % 8 & ((1 << width) - 1)) << i * block.fields[0].width;
      }
      return code;
    }
    const u64 bit = (has_k_first() ? u64(column) * rows + row : u64(row) * columns + column) * bits;
    if (bits > 8) return load_bytes(codes + bit / 8, bits / 8);
    const u32 later = bit % 8 + bits > 8 ? load_global<1>(codes + bit / 8 + 1) : 0;
    return ((load_global<1>(codes + bit / 8) | later << 8) >> bit % 8 & ((1 << bits) - 1)) ^ zero;
  }

  // The bits of an element's scale (0) or bias (1). Those of a nested one are its integer's.
  DEVICE u32 number_at(u32 row, u32 column, int which) const {
    if (container != BLOCKS) {
      const u64 index = container == PLANES       ? u64(row) * (columns / group) + column / group
                        : container == TRANSPOSED ? u64(column) * (rows / group) + row / group
                                                  : u64(column / group) * rows + row;
      return load_bytes((which ? biases : scales) + index * scale_size(), scale_size());
    }
    const u32 j = column % u32(block.elements) / group;
    const auto byte = [&](int at) { return load_global<1>(block_of(row, column) + at); };
    if (block.sides == LAST) return byte(192 + j);
    if (block.sides == PLAIN) return scale_size() == 1 ? byte(0) : byte(2 * which) | byte(2 * which + 1) << 8;
    return j < 4 ? byte(4 + 4 * which + j) & 63 : (byte(8 + j) >> 4 * which & 15) | byte(4 * which + j) >> 6 << 4;
  }

  // The f16 by which that integer is multiplied.
  DEVICE u32 lead_at(u32 row, u32 column, int which) const {
    const u64 at = block_of(row, column) + (block.sides == LAST ? 208 : 2 * which);
    return (load_global<1>(at) | load_global<1>(at + 1) << 8) ^ which << 15;
  }

  DEVICE float from_bits(u32 bits) const { return floats == F32 ? as_float(bits) : widen(floats, bits); }

  DEVICE float element_at(u32 row, u32 column) const {
    const u32 own = code_at(row, column);
    return code == FLOATS ? from_bits(own) : code == INTEGER ? float(int(own) - zero) : SmallFloat(code).decode(own);
  }

  // Before any global scale.
  DEVICE float parameter_at(u32 row, u32 column, int which) const {
    const u32 own = number_at(row, column, which);
    if (scale == NESTED) return f16_to_float(lead_at(row, column, which)) * (int(own << 24) >> 24);
    return scale == FLOATS ? from_bits(own) : decode_scale(scale, own);
  }
};
