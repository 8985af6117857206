//! Intel's Advanced Matrix Extensions: eight *registers* of up to 16 rows of 64 bytes, and their product.

#[cfg(debug_assertions)]
pub mod twin;

use std::arch::asm;
use std::arch::x86_64::__m512i;

use super::avx512::Avx512;
use super::{LINE, Line, Simd};

/// The most rows in a register.
pub const ROWS: usize = 16;

/// The shape of each register, as `ldtilecfg` reads it.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Shapes {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Shapes {
    /// Each register's rows, and the bytes in each.
    pub fn new(registers: [(usize, usize); 8]) -> Self {
        let mut shapes = Self { palette: 1, ..Self::default() };
        for (i, (rows, bytes)) in registers.into_iter().enumerate() {
            assert!((1..=ROWS).contains(&rows) && (1..=LINE).contains(&bytes));
            (shapes.rows[i], shapes.row_bytes[i]) = (rows as u8, bytes as u16);
        }
        shapes
    }
}

/// The instructions, or their twin in the tests. The registers belong to the calling thread, which configures them before
/// it does anything else.
pub trait MatrixUnit: Copy + Send + Sync + 'static {
    type S: Simd;

    fn simd(self) -> Self::S;
    fn configure(self, shapes: &Shapes);
    /// Gives the registers up, so that the operating system need not save them.
    fn release(self);
    fn zero<const TO: u8>(self);
    /// # Safety
    /// `rows` holds each row of the register, `stride` bytes after the one before.
    unsafe fn load<const TO: u8>(self, rows: &[u8], stride: usize);
    fn store<const FROM: u8>(self, to: &mut [Line; ROWS]);
    /// For each row of `X`, does [`Simd::dot`] with each of its words and that row of `CODES`.
    fn dot<const SUMS: u8, const X: u8, const CODES: u8>(self);
    /// The same vector. The compiler would otherwise keep a total that only some turns of a loop change in two registers, as
    /// integers and as floats.
    fn pinned(self, v: <Self::S as Simd>::V) -> <Self::S as Simd>::V {
        v
    }
}

#[derive(Clone, Copy)]
pub struct Amx(Avx512);

impl Amx {
    pub fn detect(simd: Avx512) -> Option<Self> {
        let features = raw_cpuid::CpuId::new().get_extended_feature_info()?;
        (features.has_amx_tile() && features.has_amx_int8() && is_granted()).then_some(Self(simd))
    }
}

/// Linux lets a process use the registers only after it has asked. It refuses if it is older than 5.16, or if a
/// thread's stack for signals has no room for them.
#[cfg(target_os = "linux")]
fn is_granted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no address.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_granted() -> bool {
    false
}

// The intrinsics are not stable. The compiler never uses these registers, and keeps `asm!` blocks in their order.
impl MatrixUnit for Amx {
    type S = Avx512;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn pinned(self, v: __m512i) -> __m512i {
        #[target_feature(enable = "avx512f")]
        #[inline]
        fn through_asm(mut v: __m512i) -> __m512i {
            // SAFETY: it is no instruction.
            unsafe { asm!("/* {0} */", inout(zmm_reg) v, options(nomem, nostack, preserves_flags)) };
            v
        }
        // SAFETY: `self` proves that the processor has AVX-512.
        unsafe { through_asm(v) }
    }

    #[inline(always)]
    fn configure(self, shapes: &Shapes) {
        // SAFETY: `self` proves that the process may use the instruction, which reads only `shapes`.
        unsafe { asm!("ldtilecfg [{}]", in(reg) shapes, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn release(self) {
        // SAFETY: `self` proves that the process may use the instruction, which touches no memory.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn zero<const TO: u8>(self) {
        // SAFETY: as for `release`.
        unsafe { asm!("tilezero tmm{}", const TO, options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const TO: u8>(self, rows: &[u8], stride: usize) {
        // SAFETY: `self` proves that the process may use the instruction, which reads only the caller's rows.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}]",
                const TO, in(reg) rows.as_ptr(), in(reg) stride,
                options(readonly, nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    fn store<const FROM: u8>(self, to: &mut [Line; ROWS]) {
        // SAFETY: `self` proves that the process may use the instruction, and `to` holds the largest register.
        unsafe {
            asm!(
                "tilestored [{} + {}], tmm{}",
                in(reg) to, in(reg) LINE, const FROM,
                options(nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    fn dot<const SUMS: u8, const X: u8, const CODES: u8>(self) {
        // SAFETY: as for `release`.
        unsafe {
            asm!(
                "tdpbsud tmm{}, tmm{}, tmm{}",
                const SUMS, const X, const CODES,
                options(nomem, nostack, preserves_flags),
            )
        }
    }
}
