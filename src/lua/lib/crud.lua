-- The module `crud`. The node's own router does the work.

local _, import = ...
local routed = import('vshard').routed
local fun = import('fun')

local PAGE = 1000

local crud = {}

for name in ([[insert insert_object insert_many insert_object_many replace replace_object replace_many replace_object_many
        upsert upsert_object upsert_many upsert_object_many update delete truncate get select count len min max
        schema storage_info stats]]):gmatch('%S+') do
    crud[name] = routed('crud.' .. name)
end

-- Routers and storages need no setting up, and keep no statistics.
for _, name in ipairs({'init_router', 'stop_router', 'init_storage', 'stop_storage', 'cfg', 'reset_stats'}) do
    crud[name] = function() end
end

local function object_of(row, metadata)
    local object = {}
    for position, field in ipairs(metadata) do
        object[field.name] = row[position]
    end
    return object
end

function crud.unflatten_rows(rows, metadata)
    return fun.iter(rows):map(function(row) return object_of(row, metadata) end):totable()
end

function crud.pairs(space, conditions, options)
    local paging = {}
    for name, value in pairs(options or {}) do
        paging[name] = value
    end
    local left, use_tomap, size = paging.first or math.huge, paging.use_tomap, paging.batch_size or PAGE
    if left < 0 then
        error("Negative first isn't allowed for pairs", 2)
    end
    paging.use_tomap = nil
    local page, position = nil, 0
    local function step()
        if not page or position == #page.rows and #page.rows == paging.first then
            paging.first, paging.after = math.min(left, size), page and page.rows[position] or paging.after
            local failure
            page, failure = crud.select(space, conditions, paging)
            if not page then
                error('Failed to generate iterator: ' .. tostring(failure), 0)
            end
            left, position = left - #page.rows, 0
        end
        local row = page.rows[position + 1]
        if row then
            position = position + 1
            return position, use_tomap and object_of(row, page.metadata) or row
        end
    end
    return fun.wrap(step, false, 0)
end

return crud
