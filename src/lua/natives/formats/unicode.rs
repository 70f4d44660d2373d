//! What the module `utf8` needs Unicode's tables for.

use icu_collator::options::{CollatorOptions, Strength};
use icu_collator::{CollatorBorrowed, CollatorPreferences};
use icu_properties::CodePointMapData;
use icu_properties::props::{GeneralCategory, GeneralCategoryGroup};

use crate::lua::failure::Result;
use crate::lua::natives::{Natives, text};
use crate::lua::vm::{Lua, Slot};

pub fn register(natives: &mut Natives) {
    natives.raw("utf8_upper", |_, lua| convert(lua, str::to_uppercase));
    natives.raw("utf8_lower", |_, lua| convert(lua, str::to_lowercase));
    natives.raw("utf8_isalpha", |_, lua| consists_of(lua, GeneralCategoryGroup::Letter));
    natives.raw("utf8_isdigit", |_, lua| consists_of(lua, GeneralCategoryGroup::DecimalNumber));
    natives.raw("utf8_isupper", |_, lua| consists_of(lua, GeneralCategoryGroup::UppercaseLetter));
    natives.raw("utf8_islower", |_, lua| consists_of(lua, GeneralCategoryGroup::LowercaseLetter));
    // The third argument says whether to ignore case and accents.
    natives.raw("utf8_compare", |_, lua| {
        let mut options = CollatorOptions::default();
        options.strength = lua.get(Slot(3)).is_true().then_some(Strength::Primary);
        let collator = CollatorBorrowed::try_new(CollatorPreferences::default(), options)
            .map_err(|error| error.to_string())?;
        lua.push_number(collator.compare_utf8(text(lua, 1)?, text(lua, 2)?) as i8);
        Ok(1)
    });
}

/// Bytes that are not UTF-8 stay as they are.
fn convert(lua: &Lua, change_case: fn(&str) -> String) -> Result<usize> {
    let mut converted = Vec::new();
    for chunk in text(lua, 1)?.utf8_chunks() {
        converted.extend_from_slice(change_case(chunk.valid()).as_bytes());
        converted.extend_from_slice(chunk.invalid());
    }
    lua.push_str(converted);
    Ok(1)
}

fn consists_of(lua: &Lua, group: GeneralCategoryGroup) -> Result<usize> {
    let categories = CodePointMapData::<GeneralCategory>::new();
    let is_member = |character: char| group.contains(categories.get(character));
    let text = str::from_utf8(text(lua, 1)?).unwrap_or_default();
    lua.push_bool(!text.is_empty() && text.chars().all(is_member));
    Ok(1)
}
