-- An application for Tarantool 3's file. Each order must have its customer.

local fiber = require('fiber')

local function create_schema()
    box.schema.space.create('customers', {id = 513, is_sync = true}):create_index('primary')
    box.schema.space.create('orders', {
        id = 512, is_sync = true, format = {{'id', 'unsigned'}, {'customer', 'unsigned', foreign_key = {space = 'customers', field = 1}}},
    }):create_index('primary')
    box.space.customers:insert({1})
end

fiber.create(box.once, 'schema', create_schema)

rawset(_G, 'add', function(id, customer)
    return box.space.orders:insert({id, customer or 1})
end)
