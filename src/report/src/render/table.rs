//! Tables, in no medium yet.

pub struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Align {
    Left,
    Right,
}

/// A table's column. Where the table is too wide, those of the highest `spare` go first; 0 stays.
#[derive(Clone, Copy)]
pub struct Column {
    pub title: &'static str,
    pub align: Align,
    pub spare: u8,
}

impl Column {
    pub const fn left(title: &'static str, spare: u8) -> Self {
        Self {
            title,
            align: Align::Left,
            spare,
        }
    }

    pub const fn right(title: &'static str, spare: u8) -> Self {
        Self {
            title,
            align: Align::Right,
            spare,
        }
    }
}

pub fn text(title: &'static str) -> Column {
    Column::left(title, 0)
}

pub fn figures(title: &'static str) -> Column {
    Column::right(title, 0)
}
