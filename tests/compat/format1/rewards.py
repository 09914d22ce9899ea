def varied(completion_ids, **kwargs):
    return [ids[0] % 3 for ids in completion_ids]
