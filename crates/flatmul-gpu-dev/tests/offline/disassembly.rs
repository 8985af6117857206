//! Reads the machine code that NVRTC makes.
//!
//! A memory instruction takes a descriptor from a pair of uniform registers, written `desc[UR4]`. For `cp.async` with a
//! cache hint, several releases of NVRTC name a pair that nothing writes, and the GPU stops at an illegal instruction.

use std::collections::HashSet;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// NVIDIA's disassembler, which is on the `PATH` of a toolkit.
const TOOL: &str = "nvdisasm";

/// The instructions of a cubin whose descriptor nothing writes.
pub fn unsound_instructions(cubin: &[u8]) -> Result<Vec<String>> {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?;
    std::fs::write(&file, cubin)?;
    let output = Command::new(TOOL).args(["--print-code", "--no-dataflow"]).arg(file.path()).output();
    let output = output.with_context(|| format!("cannot run {TOOL}"))?;
    ensure!(output.status.success(), "{TOOL} failed: {}", String::from_utf8_lossy(&output.stderr));
    let listing = String::from_utf8(output.stdout)?;
    ensure!(listing.contains("EXIT"), "{TOOL} gave no code");
    Ok(listing.split(".section").flat_map(unsound_in_function).map(String::from).collect())
}

fn unsound_in_function(listing: &str) -> Vec<&str> {
    // An instruction stands between the comment with its address and a semicolon.
    let lines = listing.lines().filter_map(|line| Some(line.split_once("*/")?.1.split_once(';')?.0.trim()));
    let written: HashSet<_> = lines.clone().filter_map(destination).flatten().collect();
    let is_set = |first: u32| written.contains(&first) && written.contains(&(first + 1));
    lines.filter(|line| !line.split("desc[").skip(1).filter_map(uniform_register).all(is_set)).collect()
}

/// The number of the uniform register that a text starts with.
fn uniform_register(text: &str) -> Option<u32> {
    text.strip_prefix("UR")?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The uniform registers that an instruction writes: its first operand that is no predicate, as wide as its type.
fn destination(instruction: &str) -> Option<std::ops::Range<u32>> {
    let mut words = instruction.split([' ', ',']).filter(|word| !word.is_empty() && !word.starts_with('@'));
    let opcode = words.next()?;
    let first = uniform_register(words.find(|word| !word.trim_start_matches('U').starts_with('P'))?)?;
    let width = opcode.split('.').find_map(|modifier| match modifier {
        "64" | "WIDE" => Some(2),
        "128" => Some(4),
        _ => None,
    });
    Some(first..first + width.unwrap_or(1))
}

pub fn finds_descriptors_that_nothing_writes() -> Result<()> {
    let sound = "/*0000*/ LDCU.128 UR8, c[0x0][0x380] ;
        /*0010*/ @P0 R2UR P1, UR4, R2 ;
        /*0020*/ UMOV UR5, 0x12f00000 ;
        /*0030*/ LDG.E R0, desc[UR10][R2.64] ;
        /*0040*/ @!P0 LDGSTS.E.128 [R1+UR8], desc[UR4][R2.64] ;";
    ensure!(unsound_in_function(sound).is_empty(), "sound code was refused");
    for unsound in ["LDGSTS.E.128 [R39+UR0], desc[UR1][R2.64]", "STG.E desc[UR11][R2.64], R0"] {
        let listing = format!("{sound}\n/*0050*/ {unsound} ;");
        ensure!(unsound_in_function(&listing) == [unsound], "{unsound} went unseen");
    }
    Ok(())
}
