//! How much each column of a layer matters, guessed from the weights alone.
//!
//! An error in a weight counts as much as the square of the activation that it meets. No text is run to find those. But training
//! leaves traces of them: a norm's weights scale its channels, and layers have small weights for channels that are large.
//! Each rule below is the one of a few that best matched the Fisher information of the three SmolLM2 models.

use anyhow::Result;
use flatmul::View;
use flatmul_numerics::magnitude::Columns;

use super::layers::Role;
use super::widened;

/// The weights that are widened at a time.
const BAND: usize = 1 << 18;

/// Each over their mean, and no less than `floor`.
fn relative(values: &[f32], floor: f32) -> Vec<f32> {
    let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64;
    // `max` passes over the NaN that zeros and overflows give.
    values.iter().map(|&value| ((f64::from(value) / mean) as f32).max(floor)).collect()
}

/// `norm` has the weights of the norm whose output the layer takes, if there is one.
pub fn of(role: Role, floats: View<'_>, norm: Option<&[f32]>) -> Result<Vec<f32>> {
    let (rows, count) = (floats.shape()[0], floats.shape()[1]);
    let (mut columns, height) = (Columns::new(count), BAND.div_ceil(count));
    if matches!(role, Role::Head | Role::Value | Role::Output | Role::Gate | Role::Up | Role::Down) {
        for first in (0..rows).step_by(height) {
            columns.add(&widened(floats.narrow(0, first..rows.min(first + height))?)?);
        }
    }
    let gains = norm.map_or(vec![1.0; count], |norm| {
        relative(&Vec::from_iter(norm.iter().map(|gain| gain * gain)), 0.02)
    });
    let (squares, peaks) = (relative(&columns.squares, 0.01), relative(&columns.largest, 0.0));
    let column = |((gain, square), peak): ((f32, f32), f32)| match role {
        Role::Embedding => 1.0,
        Role::Query | Role::Key | Role::Router | Role::Other => gain,
        Role::Head => gain * square,
        Role::Value => gain / (square * square),
        Role::Output | Role::Gate | Role::Up => gain / square,
        // A weight that dwarfs the other columns' largest marks the input of a massive activation.
        Role::Down => square.recip() + libm::powf(peak / 3.0, 8.0).min(1000.0),
    };
    Ok(gains.into_iter().zip(squares).zip(peaks).map(column).collect())
}
