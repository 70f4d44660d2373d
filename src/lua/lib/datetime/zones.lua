-- Time zones, by name and by number. An abbreviation has one offset, and a region has the host's rules.

local native, import = ...
local numbers = import('datetime/zone_numbers')

-- `TZ` has the name of each number, and the number of each name.
local zones = {TZ = {}}
local by_number, abbreviations, regions = {}, {}, {}

local function add(number, name)
    local zone = {number = tonumber(number), name = name}
    by_number[zone.number], zones.TZ[zone.number], zones.TZ[name] = zone, name, zone.number
    return zone
end

for number, name, offset in string.gmatch(numbers.abbreviations, '(%d+):(%a+):(%S+)') do
    local zone = add(number, name)
    zone.offset, zone.is_ambiguous, abbreviations[string.upper(name)] = tonumber(offset), offset == '?', zone
end

local region
for number, name in string.gmatch(numbers.regions, '(%d*):?(%S+)') do
    region = number ~= '' and add(number, name) or region
    region.is_region, regions[name] = true, region
end

function zones.named(name)
    return regions[name] or abbreviations[string.upper(name)]
end

function zones.name_of(number)
    return by_number[number] and by_number[number].name or ''
end

-- Gives nil unless the zone has a known offset.
function zones.offset_at(number, wall_clock)
    local zone = by_number[number]
    return zone and (zone.is_region and native.zone_offset(zone.name, wall_clock) or zone.offset)
end

function zones.is_region(number)
    return by_number[number] ~= nil and by_number[number].is_region == true
end

function zones.is_dst(number, epoch)
    return zones.is_region(number) and native.zone_is_dst(by_number[number].name, epoch)
end

return zones
